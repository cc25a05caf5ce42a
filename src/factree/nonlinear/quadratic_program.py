"""Minimises the model of an augmented Lagrangian within bounds.

The model keeps the kinks of the linearised inequalities, so a step stops at those that it has not
met yet. It is piecewise quadratic. Guessing the active set is quick where it changes little, and an
interior point method finds it where it changes much.
"""

from typing import NamedTuple, Protocol

import numpy as np

from factree.core.bounds import Bounds
from factree.nonlinear.penalty import Penalty
from factree.runtime.arrays import Floats, Mask

_MOST_GUESSES = 3
_MOST_INTERIOR_STEPS = 50
_TO_BOUNDARY = 0.995
_GAP = 1e-7  # of the decrease; a wider one misjudges the active set, and costs more in the end
_LEAST_GAP = 1e-18  # of the cost


class Model(Protocol):
    @property
    def penalty(self) -> Penalty: ...

    def scale(self) -> Floats: ...

    def slope(self, step: Floats, rows: Floats) -> Floats:
        """The gradient after a step, if the rows then have these values."""

    def decrease(self, step: Floats) -> float: ...

    def prepare(self, shares: Floats, is_held: Mask, diagonal: Floats | float = 0.0) -> None:
        """Factorise the Hessian with a share of each row, and with more on its diagonal."""

    def newton_step(self, slope: Floats) -> Floats: ...


class ActiveSet(NamedTuple):
    rows: Mask
    at_lower: Mask
    at_upper: Mask

    @classmethod
    def at_start(cls, penalty: Penalty, room: Bounds) -> "ActiveSet":
        rows = penalty.is_active(penalty.shifted)
        slope = penalty.gradient(penalty.shifted * rows)
        return cls(rows, (room.lower == 0) & (slope >= 0), (room.upper == 0) & (slope <= 0))


class Minimum(NamedTuple):
    step: Floats
    active: ActiveSet
    is_found: bool


def _by_active_sets(model: Model, room: Bounds, active: ActiveSet) -> Minimum:
    """The primal-dual method of Hintermüller, Ito and Kunisch (2002). It can cycle."""
    penalty = model.penalty
    for _ in range(_MOST_GUESSES):
        is_held = active.at_lower | active.at_upper
        model.prepare(active.rows.astype(np.float64), is_held)
        step = np.where(active.at_lower, room.lower, np.where(active.at_upper, room.upper, 0.0))
        step += model.newton_step(model.slope(step, penalty.after(step) * active.rows))
        rows = penalty.after(step)
        slope = model.slope(step, rows * active.rows)
        following = ActiveSet(
            penalty.is_active(rows),
            (step < room.lower) | (active.at_lower & (slope >= 0)),
            (step > room.upper) | (active.at_upper & (slope <= 0)),
        )
        if all(map(np.array_equal, active, following)):
            return Minimum(step, active, True)
        active = following
    return Minimum(room.clip(step), active, False)


class _InteriorPoint:
    """Mehrotra's predictor-corrector method (1992).

    Each inequality and finite bound has a slack s = b - a'x + d y and a dual y, with s, y >= 0.
    An inequality gives way by its dual, so its d is one; a bound's is zero.
    """

    def __init__(self, model: Model, room: Bounds) -> None:
        self._model = model
        self._room = room
        penalty = model.penalty
        self._rows = np.flatnonzero(~penalty.is_two_sided)
        self._row_signs = np.where(penalty.limits.lower[self._rows] == 0, 1.0, -1.0)
        lower = np.flatnonzero(np.isfinite(room.lower))
        upper = np.flatnonzero(np.isfinite(room.upper))
        self._unknowns = np.concatenate([lower, upper])
        signs = np.repeat([-1.0, 1.0], [len(lower), len(upper)])
        self._normals = signs * np.sqrt(model.scale()[self._unknowns])
        self._of_rows = slice(len(self._rows))
        self._of_bounds = slice(len(self._rows), None)
        self._offsets = np.concatenate(
            [
                -self._row_signs * penalty.shifted[self._rows],
                self._normals * np.concatenate([room.lower[lower], room.upper[upper]]),
            ]
        )
        self._gives_way = np.repeat([1.0, 0.0], [len(self._rows), len(self._unknowns)])
        self._cost = float(penalty.costs.sum())
        self._unit = np.sqrt(2 * self._cost / len(self._offsets))
        self._step = np.zeros(len(room.lower))
        self._slacks = np.maximum(abs(self._offsets), self._unit)
        self._duals = self._unit**2 / self._slacks

    def _along_normals(self, step: Floats) -> Floats:
        rows = self._row_signs * self._model.penalty.change(step)[self._rows]
        return np.concatenate([rows, self._normals * step[self._unknowns]])

    def _by_unknown(self, numbers: Floats) -> Floats:
        return np.bincount(self._unknowns, numbers, len(self._step)).astype(np.float64)

    def _factorize(self) -> None:
        self._divisors = self._slacks + self._gives_way * self._duals
        stiffness = self._duals / self._divisors
        shares = np.ones(len(self._model.penalty.shifted))
        shares[self._rows] = stiffness[self._of_rows]
        diagonal = self._by_unknown(stiffness[self._of_bounds] * self._normals**2)
        self._model.prepare(shares, np.zeros(len(self._step), np.bool_), diagonal)
        slacks = self._offsets - self._along_normals(self._step) + self._gives_way * self._duals
        self._errors = slacks - self._slacks
        self._row_values = self._model.penalty.after(self._step)

    def _direction(self, products: Floats | float) -> tuple[Floats, Floats, Floats]:
        """Of the step, the slacks and the duals, toward these products of the latter two."""
        duals = (products - self._duals * (self._slacks + self._errors)) / self._divisors
        forces = self._duals + duals
        self._row_values[self._rows] = self._row_signs * forces[self._of_rows]
        slope = self._model.slope(self._step, self._row_values)
        slope += self._by_unknown(self._normals * forces[self._of_bounds])
        step = self._model.newton_step(slope)
        along = self._along_normals(step)
        duals += self._duals * along / self._divisors
        return step, self._errors - along + self._gives_way * duals, duals

    def _longest(self, slacks: Floats, duals: Floats) -> float:
        return 1 / max(1.0, -(slacks / self._slacks).min(), -(duals / self._duals).min())

    def minimize(self) -> Minimum:
        self._factorize()
        _, slacks, duals = self._direction(0.0)  # for the start of Nocedal and Wright, section 16.6
        self._slacks = np.maximum(abs(self._slacks + slacks), self._unit)
        self._duals = np.maximum(abs(self._duals + duals), self._unit)
        infeasibility = 1.0
        for _ in range(_MOST_INTERIOR_STEPS):
            self._factorize()
            gap = (self._slacks * self._duals).mean()
            _, slacks, duals = self._direction(0.0)
            length = self._longest(slacks, duals)
            reached = ((self._slacks + length * slacks) * (self._duals + length * duals)).mean()
            step, slacks, duals = self._direction(gap * (reached / gap) ** 3 - slacks * duals)
            length = _TO_BOUNDARY * self._longest(slacks, duals)
            self._step += length * step
            self._slacks += length * slacks
            self._duals += length * duals
            infeasibility *= 1 - length
            if infeasibility < _GAP:
                decrease = self._model.decrease(self._room.clip(self._step))
                if (self._slacks * self._duals).sum() <= _GAP * decrease + _LEAST_GAP * self._cost:
                    return self._minimum(is_found=True)
        return self._minimum(is_found=False)

    def _minimum(self, *, is_found: bool) -> Minimum:
        is_tight = self._duals > self._slacks
        rows = self._model.penalty.is_two_sided.copy()
        rows[self._rows] = is_tight[self._of_rows]
        sides = self._by_unknown(is_tight[self._of_bounds] * self._normals)
        return Minimum(self._room.clip(self._step), ActiveSet(rows, sides < 0, sides > 0), is_found)


def minimize(model: Model, room: Bounds, guess: ActiveSet) -> Minimum:
    """`room` has the bounds on the step."""
    if (guessed := _by_active_sets(model, room, guess)).is_found:
        return guessed
    inside = _InteriorPoint(model, room).minimize()
    exact = _by_active_sets(model, room, inside.active)  # which ends on the bounds, not near them
    if exact.is_found:
        return exact
    return inside if model.decrease(inside.step) > 0 else inside._replace(step=0 * inside.step)
