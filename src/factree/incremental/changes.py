"""The changes that wait for a smoother's next update."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.bounds import Bounds
from factree.core.variables import Keys, Variables


class Hold(NamedTuple):
    keys: Keys
    components: NDArray[np.intp] | None
    is_held: bool


class Changes:
    def __init__(self) -> None:
        self.values: dict[tuple[Variables, int], Any] = {}
        self.valueless: dict[tuple[Variables, int], None] = {}  # to take theirs from factors
        self.stamps: dict[tuple[Variables, int], float] = {}
        self.additions: list[tuple[Any, Any]] = []  # factors and serials, or a single and its own
        self.removals: dict[int, None] = {}  # serials, in order
        self.holds: list[Hold] = []
        self.leaving: list[Keys] = []
        self.bounds: dict[tuple[Variables, int], Bounds] = {}

    def copy(self) -> "Changes":
        copied = Changes()
        vars(copied).update({name: part.copy() for name, part in vars(self).items()})
        return copied

    def is_empty(self) -> bool:
        return not any(vars(self).values())
