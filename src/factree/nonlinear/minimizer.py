"""The trust-region minimiser. It joins a `State`, a `LinearSolver` and a `Strategy`."""

import copy
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from factree.nonlinear.convergence import Criterion
from factree.nonlinear.linear_solver import LinearSolver, Step
from factree.nonlinear.strategies import Strategy

MOST_FAILURES_IN_A_ROW = 60
MOST_STEPS_UPHILL = 4
PATIENCE = 50  # iterations that may go by with no gain that matters
CLOSE_PREDICTION = 0.01  # a step whose decrease is predicted so well needs no other test
# A decrease under this part of the noise's cost moves the optimum by less than its uncertainty.
INSIGNIFICANT = 0.01
SHORT_STEP = 0.01  # promises at most this part of what the undamped step did
COST_ROUNDING = 2e-15  # the part of a cost that is lost in adding it up
ZERO_COST = 1e-26  # of the first cost, or of 1: residuals of 1e-13 count as an exact fit
LEAST_CURVATURE = 0.01  # that the cost is taken to have, as a part of the model's


class Iteration(NamedTuple):
    """One step that was tried, or with no predicted decrease, work on a second start."""

    number: int
    cost: float  # of the accepted values after it
    predicted_decrease: float
    accepted: bool
    seconds: float  # since the solve began


class Outcome(NamedTuple):
    converged: bool
    reason: str


CONVERGED = Outcome(True, "no step can lower the cost by more than the tolerance")
CONVERGED_BY_TRIAL = Outcome(
    True, "no step that was tried, long or short, gains more than the tolerance"
)
ROUNDED = Outcome(True, "what is left to gain is rounding error")
STOPPED = Outcome(False, "the callback stopped it")
INTERRUPTED = Outcome(False, "it was interrupted")
STUCK = Outcome(False, "no step lowers the cost, however short")
BLOCKED = Outcome(False, "every step that would lower the cost makes a residual NaN")


def out_of_iterations(limit: int) -> Outcome:
    return Outcome(False, f"it reached max_iterations={limit}")


def _is_rounding(solver: LinearSolver, decrease: float, *, met_nan: bool) -> bool:
    """Next to a pole, rounding could cost anything. So where NaN shows that one may be near, only
    a step of less than a standard deviation is taken for rounding."""
    return (not met_nan or decrease < 0.5) and decrease <= solver.rounding_cost()


class _Progress:
    """What one run has seen of its steps."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self.failures = 0  # in a row
        self.met_nan = False  # in the last step that failed
        self.met_barrier = False  # whether even a short step gave NaN since the last undamped one
        self.steps_since_full = 0
        self.last_promise = math.inf  # of the last undamped step
        self.cost_at_full_failure = math.inf  # if that step failed
        self.underestimate = 1.0
        """What is left to gain, over what a step promises. Under a loss the model is more curved
        than the cost, and so its steps stop short."""

    def note(self, step: Step, cost: float, gain_ratio: float | None, was_finite: bool) -> None:
        """`gain_ratio` is the actual decrease over the predicted one, or None after a failure."""
        self.costs.append(cost)
        self.steps_since_full += 1
        if step.is_full:
            self.steps_since_full = 0
            self.met_barrier = False
            self.last_promise = step.decrease
            self.cost_at_full_failure = cost if gain_ratio is None else math.inf
        if gain_ratio is None:
            self.failures += 1
            self.met_nan = not was_finite
            self.met_barrier |= self.met_nan and step.decrease <= SHORT_STEP * self.last_promise
            self.underestimate = 1.0
        else:
            self.failures = 0
            self.underestimate = 1 / min(max(2 - gain_ratio, LEAST_CURVATURE), 1.0)


class Descent:
    """Minimises the cost from a state's accepted values. `run` may be called for each start."""

    def __init__(
        self,
        method: Callable[[LinearSolver], Strategy],
        criterion: Criterion | float,
        began: float = 0.0,
        callback: Callable[[Iteration], object] | None = None,
    ) -> None:
        """A number for `criterion` is the part of the cost that is negligible."""
        self.method = method
        self.criterion = criterion if isinstance(criterion, Criterion) else Criterion(criterion)
        self._callback = callback
        self.history: list[Iteration] = []
        self.cost = math.nan
        self.zero_cost = 0.0
        """A cost up to this counts as an exact fit."""
        self.left_out = 0.0
        """The cost of factors that are not in the problem, which the history includes."""
        self.was_stopped = False
        self.damping = 0.0
        """That of the last step. A checkpoint keeps it, and gives it back as `first_damping`."""
        self.first_damping: float | None = None
        self.limit_counts_starts = True
        """Whether the entries that starts add to the history count toward the limit."""
        self._uncounted = 0
        self._limit = 0
        self._began = began

    def for_subproblem(self, criterion: Criterion, left_out: float) -> "Descent":
        """One for another problem, which goes on with this one's history and callback."""
        other = copy.copy(self)
        other.criterion = criterion
        other.left_out = left_out
        return other

    def iterations_left(self, limit: int) -> int:
        return limit + self._uncounted - len(self.history)

    def may_go_on(self, limit: int) -> bool:
        return self.iterations_left(limit) > 0 and not self.was_stopped

    def _record(self, predicted_decrease: float, *, accepted: bool) -> None:
        """Add an entry to the history, and show it to the callback."""
        seconds = time.perf_counter() - self._began
        cost = self.cost + self.left_out
        iteration = Iteration(len(self.history) + 1, cost, predicted_decrease, accepted, seconds)
        self.history.append(iteration)
        self.was_stopped = self._callback is not None and bool(self._callback(iteration))

    def record_step(self, cost: float, predicted_decrease: float, *, accepted: bool) -> None:
        """Add an entry for a step that something else took."""
        self.cost = cost
        self._record(predicted_decrease, accepted=accepted)

    def record_start(self, *, accepted: bool) -> None:
        """Add an entry for work on another start, or if `accepted`, for the move to that."""
        self._uncounted += not self.limit_counts_starts
        self._record(0.0, accepted=accepted)

    def _watchdog(self, solver: LinearSolver, strategy: Strategy, step: Step, cost: float) -> float:
        """Step on from trial values that cost too much, while the model expects to recover.

        A step along a curved valley climbs its wall, and the next one drops to a lower point of
        its floor. Turning a long trajectory is such a valley; damping would crawl along it.
        This is the watchdog technique of Chamberlain, Powell, Lemaréchal and Pedersen (1982).
        """
        for _ in range(MOST_STEPS_UPHILL):
            if not self.cost <= cost < math.inf or self.iterations_left(self._limit) <= 1:
                break
            following = strategy.follow(step)
            if following is None or not cost - following.decrease < self.cost:
                break
            self._record(step.decrease, accepted=False)
            if self.was_stopped:
                break
            solver.state.retract(following.vector)
            cost = solver.linearize()
        return cost

    def _try(
        self, solver: LinearSolver, strategy: Strategy, step: Step, may_go_uphill: bool
    ) -> float:
        """Move the trial values. Returns their cost, or the present one if they are not trusted."""
        solver.state.retract(step.vector)
        cost = solver.linearize()  # most steps succeed, so linearise at once
        if abs(self.cost - cost - step.decrease) <= CLOSE_PREDICTION * step.decrease:
            return cost
        if solver.state.risks_evaporation(solver.diagonals):
            return max(cost, self.cost)
        return self._watchdog(solver, strategy, step, cost) if may_go_uphill else cost

    def _is_small(self, solver: LinearSolver, decrease: float) -> bool:
        return bool(
            self.criterion.is_negligible(decrease, self.cost, solver.state.count_costs_over)
        )

    def _propose(
        self, solver: LinearSolver, strategy: Strategy, underestimate: float
    ) -> tuple[Step, bool]:
        """The next step, and whether it is negligible. No inexact solve may make it look so."""
        self.damping = strategy.damping
        step = strategy.propose()
        is_small = self._is_small(solver, underestimate * step.decrease)
        if is_small and step.is_full:
            refined = solver.refine(step, self.criterion.most(self.cost))
            if refined is not step:
                return refined, self._is_small(solver, underestimate * refined.decrease)
        return step, is_small

    def _has_stagnated(self, solver: LinearSolver, progress: _Progress) -> bool:
        if len(progress.costs) <= PATIENCE:
            return False
        gain = progress.costs[-PATIENCE] - self.cost
        count_over = solver.state.count_costs_over
        return bool(self.criterion.sufficient().is_negligible(gain, self.cost, count_over))

    def _is_exhausted(self, solver: LinearSolver, progress: _Progress, is_small: bool) -> bool:
        """Where the model is singular, the undamped step is never negligible. But it fails, and
        shorter and shorter ones, down to a negligible one, gain a negligible amount in all."""
        has_tried_all = progress.steps_since_full < PATIENCE and progress.failures == 0
        if has_tried_all and self._has_stagnated(solver, progress):
            return True
        gain = progress.cost_at_full_failure - self.cost
        return is_small and (gain <= COST_ROUNDING * self.cost or self._is_small(solver, gain))

    def _is_blocked(self, solver: LinearSolver, progress: _Progress) -> bool:
        """Whether NaN ended the steps while there was still something to gain.

        Either the undamped step shows that, or the unknowns do, each moved alone. The second test
        is blind next to a pole, as of a point on a camera, where H's diagonal is huge.
        """
        if progress.met_barrier and not _is_rounding(solver, progress.last_promise, met_nan=True):
            loose = self.criterion._replace(tolerance=INSIGNIFICANT)
            count_over = solver.state.count_costs_over
            if not loose.is_negligible(progress.last_promise, self.cost, count_over):
                return True
        if not progress.met_nan:
            return False
        gradient = solver.gradient()
        gain = solver.dot(gradient / solver.scale(), gradient) / 2
        return not gain <= max(self.criterion.sufficient().most(self.cost), solver.rounding_cost())

    def _accept_or_revert(
        self, solver: LinearSolver, step: Step, cost: float, *, is_trusted: bool
    ) -> bool:
        """Returns whether the trial values were accepted."""
        accepted = cost < self.cost or (is_trusted and cost <= self.cost * (1 + COST_ROUNDING))
        if accepted:
            solver.state.accept()
            self.cost = min(cost, self.cost)
        else:
            solver.state.revert()
        if not self.was_stopped:
            self._record(step.decrease, accepted=accepted)
        return accepted

    def _confirmation(self, solver: LinearSolver) -> Step | None:
        """Close to the minimum H hardly changes, so its last factor can find a negligible step."""
        step = solver.solve_again(self.criterion.most(self.cost))
        return step if step and self._is_small(solver, step.decrease) else None

    def run(self, solver: LinearSolver, limit: int) -> Outcome:
        """Iterate until the history has `limit` entries at the most.

        A step that damping made small shows nothing. It has converged when the undamped step is
        negligible, or when steps of every length are exhausted.
        """
        strategy = self.method(solver)
        if self.first_damping is not None:
            strategy.damping = self.first_damping
            self.first_damping = None
        self.cost = solver.linearize()
        if not math.isfinite(self.cost):
            raise solver.explain_failure()
        self._limit = limit
        self.zero_cost = ZERO_COST * min(1.0, self.cost)
        progress = _Progress()
        confirmation: Step | None = None
        while self.iterations_left(limit) > 0:
            if confirmation:
                step = confirmation
                is_small = True
            else:
                step, is_small = self._propose(solver, strategy, progress.underestimate)
            before = self.cost
            # The cost cannot show whether such a step helps. It is taken on the model's word,
            # for as long as the undamped steps keep shrinking.
            is_unresolved = step.decrease <= COST_ROUNDING * before
            is_trusted = is_unresolved and step.is_full and step.decrease < progress.last_promise

            is_converged = is_small and step.is_full
            is_small = is_small or is_unresolved
            if is_converged or self._is_exhausted(solver, progress, is_small):
                if not is_converged and self._is_blocked(solver, progress):
                    return BLOCKED
                solver.state.retract(step.vector)
                self._accept_or_revert(solver, step, solver.state.cost(), is_trusted=is_trusted)
                return CONVERGED if is_converged else CONVERGED_BY_TRIAL

            cost = self._try(solver, strategy, step, not is_small)
            accepted = self._accept_or_revert(solver, step, cost, is_trusted=is_trusted)
            if not accepted:
                solver.linearize()
            if self.cost <= self.zero_cost or (
                not accepted
                and step.is_full
                and (
                    is_unresolved
                    or _is_rounding(solver, step.decrease, met_nan=not math.isfinite(cost))
                )
            ):
                return ROUNDED
            if self.was_stopped:
                return STOPPED

            ratio = 1.0 if is_unresolved else (before - cost) / step.decrease
            progress.note(step, self.cost, ratio if accepted else None, math.isfinite(cost))
            if progress.failures > MOST_FAILURES_IN_A_ROW:
                return STUCK
            if accepted:
                strategy.succeeded(step, ratio)
            else:
                strategy.failed(step)
            confirmation = None
            is_overdue = progress.steps_since_full >= PATIENCE
            if (is_small and not step.is_full) or (
                is_overdue and self._has_stagnated(solver, progress)
            ):
                strategy.loosen()
            elif accepted and step.is_full and abs(ratio - 1) < 0.2 and before < 2 * self.cost:
                confirmation = self._confirmation(solver)
        return out_of_iterations(limit)
