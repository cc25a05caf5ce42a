"""What `ft.read` passes to the reader of a graph format."""

from typing import NamedTuple


class ReadOptions(NamedTuple):
    """A format that has no use for one ignores it."""

    dialect: str | None = None
    skip_unknown: bool = False
    repair_information: bool = False
    anchors: bool = True  # whether to fix a pose where nothing holds the frame
