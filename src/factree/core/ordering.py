"""An elimination order as users ask for it."""

from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from factree.choices import OrderingMethod
from factree.core.problem import Problem, Selection
from factree.errors import InvalidValueError
from factree.runtime.arrays import NONE, Indices
from factree.symbolic.orderings import METHOD_NAMES


class Ordering:
    """A method, with variables forced first or last, or with groups that are eliminated in turn.

    The order is `first`, then each of `groups`, then the other variables, then `last`. Each is some
    variables, a whole family, or a list of those. The method orders each of them within itself.
    """

    def __init__(
        self,
        method: OrderingMethod = "auto",
        *,
        first: Selection = (),
        last: Selection = (),
        groups: Sequence[Selection] = (),
    ) -> None:
        if method not in METHOD_NAMES:
            raise InvalidValueError(
                f"ordering must be one of {', '.join(METHOD_NAMES)}, not {method!r}."
            )
        self.method = method
        self._groups = [first, *groups, (), last]

    def __repr__(self) -> str:
        return f"Ordering({self.method!r}, ...)"


OrderingLike: TypeAlias = Ordering | OrderingMethod | Selection


def _require_distinct(problem: Problem, variables: Indices) -> None:
    repeated = np.bincount(variables, minlength=len(problem.flags)) > 1
    if repeated.any():
        raise InvalidValueError(f"The ordering names {problem.name_variables(repeated)} twice.")


def resolve(
    ordering: OrderingLike, problem: Problem, members: NDArray[Any]
) -> tuple[str, Indices | None]:
    """A method's name, and if there are groups, that of each variable that is to be ordered."""
    if isinstance(ordering, str):
        return Ordering(cast(OrderingMethod, ordering)).method, None
    groups = np.full(len(problem.flags), NONE, np.int32)
    if isinstance(ordering, Ordering):
        named = [problem.select(group) for group in ordering._groups]
        _require_distinct(problem, np.concatenate(named))
        groups[:] = len(named) - 2
        for number, group in enumerate(named):
            groups[group] = number
        return ordering.method, groups[members]
    given = problem.select(ordering)
    _require_distinct(problem, given)
    groups[given] = np.arange(len(given))
    left_out = np.zeros(len(groups), np.bool_)
    left_out[members] = groups[members] == NONE
    if left_out.any():
        raise InvalidValueError(
            f"The ordering leaves out {problem.name_variables(left_out)}. "
            "To order only some variables, use ft.Ordering(first=...) or (last=...)."
        )
    return "natural", groups[members]
