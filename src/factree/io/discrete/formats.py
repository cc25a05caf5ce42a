"""Which format a file's name stands for. Nothing heavy is imported here."""

from pathlib import Path
from typing import Literal, NamedTuple

from factree.io.streams import plain_suffix

Dialect = Literal["standard", "agrum", "pgmpy"]
Task = Literal["PR", "MAR", "MPE", "MMAP"]

TASK_NAMES: dict[str, Task] = {"PR": "PR", "MAR": "MAR", "MPE": "MPE", "MAP": "MPE", "MMAP": "MMAP"}
BY_SUFFIX = {
    ".bif": "bif",
    ".xml": "xmlbif",
    ".xmlbif": "xmlbif",
    ".bifxml": "xmlbif",
    ".xbif": "xmlbif",
    ".net": "hugin",
    ".hugin": "hugin",
    ".xdsl": "genie",
    ".uai": "uai",
    ".alist": "alist",
}


class Options(NamedTuple):
    """What a reader is told. A format that has no use for one ignores it."""

    normalize: bool
    dialect: Dialect | None


def format_of(path: Path) -> str | None:
    return BY_SUFFIX.get(plain_suffix(path))


def task_of(path: Path) -> Task | None:
    """Of a UAI result file."""
    return TASK_NAMES.get(plain_suffix(path)[1:].upper())
