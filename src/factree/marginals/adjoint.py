"""The adjoint of a minimum: the solution a of H a = -slopes, with the cost's true Hessian H."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from factree.core.problem import Batch, Problem
from factree.errors import NumericalError, UnderconstrainedError
from factree.linear.cholesky import Pivots
from factree.linear.records import run_records
from factree.marginals.active_set import ActiveSet
from factree.marginals.far_origin import is_far
from factree.marginals.rank import RankAnalysis
from factree.marginals.second_derivatives import (
    require_finite,
    write_gradients,
    write_newton_records,
)
from factree.nonlinear.components import Pieces
from factree.nonlinear.null_space import FreeDirections
from factree.nonlinear.sparse_solver import Analysis, SparseSolver
from factree.nonlinear.state import EPSILON
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats, Indices, Mask

_MOST_NEWTON_STEPS = 30
_MULTIPLIER_STEPS = 2  # at least, since their error hardly shows in the decrease
_MOST_MULTIPLIER_UPDATES = 100
_NEGLIGIBLE_UPDATE = 1e-9
_ROUNDED_VIOLATION = 1e-14  # of the adjoint's length, for H with a unit diagonal
_CHORD_DECREASE = 1e-2  # of that of the step before it
_NEGLIGIBLE_DECREASE = 1e-15  # of the cost
_STALLED_DECREASE = 1e-9  # of the cost: below it, Newton's method stalls only on rounding
_CANCELLATION = 1e-6  # what is left of slopes that cancel, even in single precision
_FLAT_CURVATURE = 1e-8  # of H with a unit diagonal
_MOST_ROUNDING_ERROR = 1e-3  # a bound on the adjoint's, relatively

ByFamily = dict[str, Floats]
"""For each family, a row for each variable, along the axes of the solver's steps."""


class Adjoint(NamedTuple):
    values: Floats  # the minimum, to rounding
    steps: ByFamily


def _records_by_batch(system: SparseSolver) -> dict[Batch, Floats]:
    records = system.cholesky.records
    batches = enumerate(system.problem.batches)
    return {batch: run_records(records.shapes, records.values, run) for run, batch in batches}


def factorize_hessian(system: SparseSolver, held: Mask, scale: Floats) -> Pivots:
    """The true one, at the trial values. `scale` is about its diagonal."""
    cholesky = system.cholesky
    records = _records_by_batch(system)
    for batch, own in records.items():
        write_newton_records(batch, system.state.trial, own, system.threads)
    cholesky.pivoting.floors[:] = cholesky.LEAST_PIVOT * scale
    cholesky.pivoting.shifts[:] = np.where(held, np.inf, 0.0)
    cholesky.factorize()
    pivots = cholesky.pivots()
    if pivots.held_count > np.count_nonzero(held) or not np.isfinite(pivots.square):
        for batch, own in records.items():
            require_finite(batch, own)
    return pivots


def chord_step(system: SparseSolver, held: Mask) -> tuple[Floats, float]:
    """For the gradient at the trial values and the last factor, with the decrease it promises."""
    for batch, records in _records_by_batch(system).items():
        write_gradients(batch, system.state.trial, records, system.threads)
    reduced = system.cholesky.replace_gradient(np.where(held, 0.0, system.cholesky.gradient()))
    return system.cholesky.solve(), system.dot(reduced, reduced) / 2


class _NewtonSystem:
    """It holds one unknown for each direction that the factors leave free."""

    def __init__(self, pieces: Pieces, analysis: Analysis, values: Floats, is_unique: bool) -> None:
        problem = pieces.problem
        self.system = system = SparseSolver(problem, analysis, values, Stopwatch(""))
        self.held = system.state.held.copy()
        self.free: FreeDirections | None = None
        self._pieces = pieces
        # Short of the exact minimum, a gauge shows in J' J but not in the true Hessian.
        # Far from the origin, rounding can hide it from the solver.
        if is_unique and not is_far(pieces, values):
            system.linearize()
        elif any(system.conditioning()):
            rank = RankAnalysis(problem, values, analysis)
            if len(unknowns := rank.free_unknowns()):
                self.held[unknowns] = True
                self.free = FreeDirections(rank.system)
        self.scale = system.cholesky.diagonal()
        constraints = [batch for batch in problem.batches if batch.form.constraint]
        self.active = ActiveSet(system, constraints) if constraints else None

    @cached_property
    def _piece_of_unknowns(self) -> Indices:
        return self._pieces.of_variables[self.system.state.owners()]

    def _by_piece(self, vector: Floats) -> Floats:
        """Each piece is judged alone, or a costly one would hide the others' errors."""
        if self._pieces.count == 1:
            return np.array([vector.sum()])
        return np.bincount(self._piece_of_unknowns, vector).astype(np.float64)

    def _factorize(self) -> Floats:
        """Returns the decrease that Newton's step promises in each piece."""
        pivots = factorize_hessian(self.system, self.held, self.scale)
        if (has_failed := (pivots.reciprocals == 0) & ~self.held).any():
            raise NumericalError(
                "The gradient does not exist: the solution is no strict minimum, since the cost "
                f"does not curve upward at {self._name(has_failed)}."
            )
        if self._pieces.count == 1:
            return np.array([pivots.square / 2])
        cholesky = self.system.cholesky
        reduced = cholesky.replace_gradient(np.where(self.held, 0.0, cholesky.gradient()))
        return self._by_piece(reduced * reduced) / 2

    def _name(self, is_chosen: Mask) -> str:
        problem = self.system.problem
        owners = self.system.state.owners()[is_chosen]
        return problem.name_variables(np.bincount(owners, minlength=len(problem.flags)) > 0)

    def _take_chord_steps(self, last: float, negligible: float) -> None:
        """For as long as they converge fast. They usually save a factorisation."""
        while last > negligible:
            step, decrease = chord_step(self.system, self.held)
            if not decrease < _CHORD_DECREASE * last:
                break
            self.system.state.retract(step)
            last = decrease

    def converge(self) -> None:
        """Leaves H factorised at the minimum, from which the solver stops a little short."""
        state = self.system.state
        costs = self._pieces.sum_factors(state.evaluator.costs)
        negligible = _NEGLIGIBLE_DECREASE * costs + self._by_piece(state.rounding_costs(self.scale))
        has_stalled = np.zeros(len(costs), np.bool_)
        last = np.full(len(costs), np.inf)
        for count in range(_MOST_NEWTON_STEPS):
            decreases = self._factorize()
            has_stalled |= (last / 4 < decreases) & (decreases <= _STALLED_DECREASE * costs)
            may_stop = self.active is None or count >= _MULTIPLIER_STEPS
            if may_stop and (has_stalled | (decreases <= negligible)).all():
                return
            last = decreases
            state.retract(self.system.cholesky.solve())
            if self.active:
                self.active.update_multipliers()
            else:
                self._take_chord_steps(decreases.sum(), negligible.sum())
            state.accept()
        raise NumericalError(
            "The gradient does not exist: Newton's method finds no smooth minimum at the solution. "
            "It may lie on a kink of a residual, or the solve's tolerance may be too loose."
        )

    def _step(self, slopes: Floats) -> Floats:
        self.system.cholesky.replace_gradient(np.where(self.held, 0.0, slopes))
        return self.system.cholesky.solve()

    def _along_constraints(self, active: ActiveSet, adjoint: Floats) -> Floats:
        rounding = _ROUNDED_VIOLATION * np.sqrt(self.scale @ (adjoint * adjoint))
        negligible = _NEGLIGIBLE_UPDATE * np.linalg.norm(active.violations(adjoint)) + rounding
        for _ in range(_MOST_MULTIPLIER_UPDATES):
            if np.linalg.norm(violations := active.violations(adjoint)) <= negligible:
                return adjoint
            adjoint = adjoint + self._step(active.update_adjoint_multipliers(violations))
        raise NumericalError("The gradient cannot be found: active constraints nearly coincide.")

    def solve(self, slopes: Floats) -> Floats:
        adjoint = self._step(slopes)
        if self.free is not None:
            self._require_ignored(self.free, slopes, adjoint)
        rounding = EPSILON * self._by_piece(self.scale * adjoint * adjoint)
        if (rounding > -_MOST_ROUNDING_ERROR * self._by_piece(slopes * adjoint)).any():
            raise NumericalError(
                "The gradient would be lost to rounding: the Hessian is too ill-conditioned. Fix "
                "variables in the place of very strong factors, or anchor weakly held ones."
            )
        return self._along_constraints(self.active, adjoint) if self.active else adjoint

    def _require_ignored(self, free: FreeDirections, slopes: Floats, adjoint: Floats) -> None:
        """Holding unknowns is right only if neither the loss nor the cost feels it."""
        pieces = self._piece_of_unknowns
        products = free.vectors * slopes
        changes = np.array([np.bincount(pieces, row) for row in products], np.float64)
        sizes = np.array([np.bincount(pieces, abs(row)) for row in products])
        changes[abs(changes) < _CANCELLATION * sizes] = 0
        is_moved = free.move(changes, self._by_piece(slopes * adjoint))
        if is_moved.any():
            raise UnderconstrainedError(
                "The gradient does not exist: the loss changes along a direction of "
                f"{self._name(is_moved[pieces] & (slopes != 0))} that the factors leave free. Fix "
                "a variable or add a prior; ft.diagnose says what is free."
            )
        for vector in free.vectors:
            flat = (_FLAT_CURVATURE * self.scale + EPSILON) @ vector**2
            if abs(self.system.cholesky.curvature(vector)) > flat:
                raise NumericalError(
                    "The gradient cannot be found: the Jacobian loses rank at this solution, at "
                    f"{self._name(self.held & ~self.system.state.held)}. Add a weak prior there."
                )


def exact_minimum(problem: Problem, analysis: Analysis, values: Floats, is_unique: bool) -> Floats:
    """Nearby values that follow the data smoothly, whatever the solver's last step was."""
    if not len(problem.structure.sizes):
        return values
    newton = _NewtonSystem(Pieces(problem), analysis, values, is_unique)
    newton.converge()
    newton.system.state.retract(newton.system.cholesky.solve())
    return newton.system.state.trial


def solve_adjoint(
    pieces: Pieces, analysis: Analysis, values: Floats, slopes: ByFamily, is_unique: bool
) -> Adjoint:
    """If the minimum is known to be unique, no factorisation is spent on looking for a gauge."""
    problem = pieces.problem
    steps = {name: np.zeros_like(rows) for name, rows in slopes.items()}
    if not pieces.count:
        return Adjoint(values, steps)
    newton = _NewtonSystem(pieces, analysis, values, is_unique)
    newton.converge()
    state = newton.system.state
    places = {name: state.unknowns_of(family) for name, family in problem.families.items()}
    vector = np.zeros(state.unknown_count)
    for name, (unknowns, rows) in places.items():
        vector[unknowns] = slopes[name][rows]
    adjoint = newton.solve(vector)
    for name, (unknowns, rows) in places.items():
        steps[name][rows] = adjoint[unknowns]
    return Adjoint(state.accepted, steps)
