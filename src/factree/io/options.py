"""What `ft.read` passes to the reader of a graph format."""

from typing import NamedTuple


class ReadOptions(NamedTuple):
    """A format that has no use for one ignores it."""

    dialect: str | None
    skip_unknown: bool
    repair_information: bool
