"""A smoother's options, and its report of an update."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from factree.core.variables import Keys, Variables
from factree.errors import InvalidValueError
from factree.incremental.staging import Name


@dataclass(frozen=True, kw_only=True)
class Settings:
    lag_seconds: float | None
    lag_steps: int | None
    method: Literal["gauss-newton", "dog-leg"]
    linear_solver: Literal["cholesky", "qr"]
    relinearize_threshold: float | None
    relinearize_every: int
    propagate_threshold: float
    max_iterations: int

    def __post_init__(self) -> None:
        if self.lag_seconds is not None and self.lag_steps is not None:
            raise InvalidValueError("Give lag_seconds or lag_steps, not both.")
        for name, names in (
            ("method", ("gauss-newton", "dog-leg")),
            ("linear_solver", ("cholesky", "qr")),
        ):
            if getattr(self, name) not in names:
                raise InvalidValueError(
                    f"{name} must be {' or '.join(names)}, not {getattr(self, name)!r}."
                )
        for name, value in vars(self).items():
            if name in ("lag_steps", "relinearize_every", "max_iterations"):
                wanted = "an integer of at least 1"
                fits = isinstance(value, Integral) and int(value) >= 1
            else:
                wanted = "a finite number of at least 0"
                fits = isinstance(value, Real) and 0 <= float(value) < math.inf
            is_unset = name.startswith(("lag", "relinearize_threshold")) and value is None
            if not (fits or is_unset or name in ("method", "linear_solver")):
                raise InvalidValueError(f"{name} must be {wanted}, not {value!r}.")


@dataclass(slots=True, eq=False, repr=False)
class Update:
    """What an update did. Each list has one `Keys` for each family."""

    iterations: int
    reordered: bool
    """Whether fill had grown so that the whole tree was ordered anew."""
    reeliminated_count: int
    relinearized_count: int
    discarded_count: int
    """Of factors that left the window unused, since their landmarks were too uncertain."""
    _families: list[Variables]
    _touched: NDArray[np.uint64]  # rows of a family's number, an id, and if it was relinearised
    _gone: list[Name]

    @classmethod
    def of_nothing(cls) -> "Update":
        return cls(0, False, 0, 0, 0, [], np.empty((0, 3), np.uint64), [])

    def _keys(self, labels: NDArray[np.uint64]) -> list[Keys]:
        numbers = np.unique(labels[:, 0]).tolist()
        return [Keys(self._families[k], np.sort(labels[labels[:, 0] == k, 1])) for k in numbers]

    @property
    def reeliminated(self) -> list[Keys]:
        return self._keys(self._touched)

    @property
    def relinearized(self) -> list[Keys]:
        return self._keys(self._touched[self._touched[:, 2] == 1])

    @property
    def marginalized(self) -> list[Keys]:
        rows = [(family.number, label) for family, label in self._gone]
        return self._keys(np.array(rows, np.uint64).reshape(-1, 2))

    @property
    def marginalized_count(self) -> int:
        return len(self._gone)

    def followed_by(self, later: "Update") -> "Update":
        """The report of both together."""
        rows = np.vstack([self._touched, later._touched])
        rows = rows[np.lexsort(rows.T[::-1])]
        is_last = np.ones(len(rows), np.bool_)  # of a variable's rows, so relinearised if any was
        is_last[:-1] = (rows[:-1, :2] != rows[1:, :2]).any(axis=1)
        rows = rows[is_last]
        return Update(
            self.iterations + later.iterations,
            self.reordered or later.reordered,
            len(rows),
            int(rows[:, 2].sum()),
            self.discarded_count + later.discarded_count,
            later._families,
            rows,
            self._gone + later._gone,
        )

    def __repr__(self) -> str:
        return (
            f"<Update: {self.reeliminated_count:,} re-eliminated, {self.relinearized_count:,} "
            f"relinearised, {len(self._gone):,} marginalised>"
        )
