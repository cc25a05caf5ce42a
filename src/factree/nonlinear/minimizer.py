"""The iteration that every way of solving shares."""

import copy
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from factree.nonlinear.convergence import Criterion
from factree.nonlinear.strategies import Method
from factree.nonlinear.system import Step, System

_MOST_FAILURES_IN_A_ROW = 60
_MOST_STEPS_UPHILL = 4
_PATIENCE = 50  # iterations that may go by with no gain that matters
_CLOSE_PREDICTION = 0.01
_COST_ROUNDING = 2e-15  # the part of a cost that is lost in adding it up
_LEAST_CURVATURE = 0.01  # that the cost is taken to have, as a part of the model's


class Iteration(NamedTuple):
    """One step that was tried."""

    number: int
    cost: float  # of the accepted values after it
    predicted_decrease: float
    accepted: bool
    seconds: float  # since the solve began


class Outcome(NamedTuple):
    converged: bool
    reason: str


CONVERGED = Outcome(True, "no step can lower the cost by more than the tolerance")
EXHAUSTED = Outcome(True, "no step that was tried, long or short, gains more than the tolerance")
_ROUNDED = Outcome(True, "what is left to gain is rounding error")
_BLOCKED = Outcome(False, "every step that would lower the cost makes a residual NaN")


def out_of_iterations(limit: int) -> Outcome:
    return Outcome(False, f"it reached max_iterations={limit}")


class _Progress:
    """What one run has seen of its steps."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self.failures = 0  # in a row
        self.met_nan = False  # in the last step that failed
        self.last_promise = math.inf  # of the last undamped step
        self.cost_at_full_failure = math.inf  # if that step failed
        self.understatement = 1.0
        """What is left to gain, over what a step promises. Under a loss the model is more curved
        than the cost, and so its steps stop short."""

    def note(self, step: Step, cost: float, gain: float | None, was_finite: bool) -> None:
        """`gain` is the actual decrease over the predicted one, or None if the step failed."""
        self.costs.append(cost)
        if step.is_full:
            self.last_promise = step.decrease
            self.cost_at_full_failure = cost if gain is None else math.inf
        if gain is None:
            self.failures += 1
            self.met_nan = not was_finite
            self.understatement = 1.0
        else:
            self.failures = 0
            self.understatement = 1 / min(max(2 - gain, _LEAST_CURVATURE), 1.0)


class Descent:
    """Minimises the cost from a system's accepted values. `run` may be called for each start."""

    def __init__(
        self,
        method: Callable[[System], Method],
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
        self.left_out = 0.0
        """The cost of factors that are not in the system, which the history includes."""
        self.was_stopped = False
        self._last_number = 0
        self._began = began

    def aside(self, criterion: Criterion, left_out: float) -> "Descent":
        """One for another system, which goes on with this one's history and callback."""
        side = copy.copy(self)
        side.criterion = criterion
        side.left_out = left_out
        return side

    def _record(self, step: Step, accepted: bool) -> None:
        seconds = time.perf_counter() - self._began
        cost = self.cost + self.left_out
        iteration = Iteration(len(self.history) + 1, cost, step.decrease, accepted, seconds)
        self.history.append(iteration)
        self.was_stopped = self._callback is not None and bool(self._callback(iteration))

    def _press_on(self, system: System, method: Method, step: Step, cost: float) -> float:
        """Step on from trial values that cost too much, while the model expects to recover.

        A step along a curved valley climbs its wall, and the next one drops to a lower point of
        its floor. Turning a long trajectory is such a valley; damping would crawl along it.
        """
        for _ in range(_MOST_STEPS_UPHILL):
            if not self.cost <= cost < math.inf or len(self.history) + 1 >= self._last_number:
                break
            following = method.follow(step)
            if following is None or not cost - following.decrease < self.cost:
                break
            self._record(step, False)
            if self.was_stopped:
                break
            system.retract(following.vector)
            cost = system.linearize()
        return cost

    def _try(self, system: System, method: Method, step: Step, may_press_on: bool) -> float:
        """Move the trial values. Returns their cost, or the present one if they are not trusted."""
        system.retract(step.vector)
        cost = system.linearize()  # most steps succeed, so linearise at once
        if abs(self.cost - cost - step.decrease) <= _CLOSE_PREDICTION * step.decrease:
            return cost
        # A leap that the model did not foresee often lands where a parameter no longer matters.
        if system.is_leap(step.vector):
            return max(cost, self.cost)
        return self._press_on(system, method, step, cost) if may_press_on else cost

    def _is_small(self, system: System, decrease: float) -> bool:
        return bool(self.criterion.is_negligible(decrease, self.cost, system.count_costs_over))

    def _propose(self, system: System, method: Method, understatement: float) -> tuple[Step, bool]:
        """The next step, and whether it is negligible. No inexact solve may make it look so."""
        step = method.propose()
        is_small = self._is_small(system, understatement * step.decrease)
        if is_small and step.is_full:
            refined = system.refine(step, self.criterion.most(self.cost))
            if refined is not step:
                return refined, self._is_small(system, understatement * refined.decrease)
        return step, is_small

    def _is_exhausted(self, system: System, progress: _Progress, is_small: bool) -> bool:
        """Where the model is singular, the undamped step is never negligible. But it fails, and
        shorter and shorter ones, down to a negligible one, gain a negligible amount in all."""
        if len(progress.costs) > _PATIENCE:
            gain = progress.costs[-_PATIENCE] - self.cost
            if self.criterion.sufficient().is_negligible(gain, self.cost, system.count_costs_over):
                return True
        gain = progress.cost_at_full_failure - self.cost
        return is_small and (gain <= _COST_ROUNDING * self.cost or self._is_small(system, gain))

    def _is_blocked(self, system: System, progress: _Progress) -> bool:
        """Whether NaN ended the steps while the unknowns, each moved alone, could still gain."""
        if not progress.met_nan:
            return False
        gradient = system.gradient()
        gain = system.dot(gradient / system.scale(), gradient) / 2
        return not gain <= max(self.criterion.sufficient().most(self.cost), system.rounding_cost())

    def _settle(self, system: System, step: Step, cost: float, *, is_trusted: bool) -> bool:
        """Accept or revert the trial values, and say which."""
        accepted = cost < self.cost or (is_trusted and cost <= self.cost * (1 + _COST_ROUNDING))
        if accepted:
            system.accept()
            self.cost = min(cost, self.cost)
        else:
            system.revert()
        if not self.was_stopped:
            self._record(step, accepted)
        return accepted

    def _confirmation(self, system: System) -> Step | None:
        """Close to the minimum H hardly changes, so its last factor can find a negligible step."""
        step = system.solve_again(self.criterion.most(self.cost))
        return step if step and self._is_small(system, step.decrease) else None

    def run(self, system: System, last_number: int) -> Outcome:
        """Iterate until the history has `last_number` entries at the most.

        A step that damping made small shows nothing. It has converged when the undamped step is
        negligible, or when steps of every length are exhausted.
        """
        method = self.method(system)
        self.cost = system.linearize()
        if not math.isfinite(self.cost):
            raise system.explain_failure()
        self._last_number = last_number
        zero_cost = 1e-26 * min(1.0, self.cost)
        progress = _Progress()
        confirmation: Step | None = None
        while len(self.history) < last_number:
            if confirmation:
                step = confirmation
                is_small = True
            else:
                step, is_small = self._propose(system, method, progress.understatement)
            before = self.cost
            # The cost cannot show whether such a step helps. It is taken on the model's word,
            # for as long as the undamped steps keep shrinking.
            is_unresolved = step.decrease <= _COST_ROUNDING * before
            is_trusted = is_unresolved and step.is_full and step.decrease < progress.last_promise

            is_converged = is_small and step.is_full
            is_small = is_small or is_unresolved
            if is_converged or self._is_exhausted(system, progress, is_small):
                if not is_converged and self._is_blocked(system, progress):
                    return _BLOCKED
                system.retract(step.vector)
                self._settle(system, step, system.cost(), is_trusted=is_trusted)
                return CONVERGED if is_converged else EXHAUSTED

            cost = self._try(system, method, step, not is_small)
            accepted = self._settle(system, step, cost, is_trusted=is_trusted)
            if not accepted:
                system.linearize()
            if self.cost <= zero_cost or (
                not accepted
                and step.is_full
                and (is_unresolved or step.decrease <= system.rounding_cost())
            ):
                return _ROUNDED
            if self.was_stopped:
                return Outcome(False, "the callback stopped it")

            gain = 1.0 if is_unresolved else (before - cost) / step.decrease
            progress.note(step, self.cost, gain if accepted else None, math.isfinite(cost))
            if progress.failures > _MOST_FAILURES_IN_A_ROW:
                return Outcome(False, "no step lowers the cost, however short")
            if accepted:
                method.succeeded(step, gain)
            else:
                method.failed(step)
            confirmation = None
            if is_small and not step.is_full:
                method.loosen()
            elif accepted and step.is_full and abs(gain - 1) < 0.2 and before < 2 * self.cost:
                confirmation = self._confirmation(system)
        return out_of_iterations(last_number)
