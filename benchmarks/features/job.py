"""A row of a table."""

from collections.abc import Callable
from typing import NamedTuple


class Job(NamedTuple):
    """`ours` and `theirs` prepare an input of some size, and return what is to be timed."""

    name: str
    sizes: tuple[int, ...]
    ours: Callable
    peer: str | None = None
    theirs: Callable | None = None
