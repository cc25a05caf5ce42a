"""The iteration that every way of solving shares."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from factree.batch.methods import Method
from factree.batch.system import Step, System

_MOST_FAILURES_IN_A_ROW = 60
_MOST_STEPS_UPHILL = 4
_CLOSE_PREDICTION = 0.01
_LEAST_TOLERANCE = 1e-20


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


class Descent:
    """Minimises the cost from a system's accepted values. `run` may be called for each start."""

    def __init__(
        self,
        method: Callable[[System], Method],
        tolerance: float,
        began: float = 0.0,
        callback: Callable[[Iteration], object] | None = None,
    ) -> None:
        self.method, self.tolerance, self._callback = method, tolerance, callback
        self.history: list[Iteration] = []
        self.cost = math.nan
        self.was_stopped = False
        self._last_number = 0
        self._began = began

    def _record(self, step: Step, accepted: bool) -> None:
        seconds = time.perf_counter() - self._began
        iteration = Iteration(len(self.history) + 1, self.cost, step.decrease, accepted, seconds)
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

    def run(self, system: System, last_number: int) -> Outcome:
        """Iterate until the history has `last_number` entries at the most."""
        method, self.cost = self.method(system), system.linearize()
        if not math.isfinite(self.cost):
            raise system.explain_failure()
        negligible, self._last_number = 1e-26 * min(1.0, self.cost), last_number
        failures, hit_nan, cheap_step = 0, False, None
        while len(self.history) < last_number:
            step = cheap_step or method.propose()
            is_small = step.decrease <= max(self.tolerance, _LEAST_TOLERANCE) * self.cost
            is_last = is_small and (step.is_full or failures > 0)
            if is_last:
                system.retract(step.vector)
                cost = system.cost()
            else:
                cost = self._try(system, method, step, not is_small)
            decrease = self.cost - cost
            if accepted := decrease > 0 or (decrease == 0 and is_last):
                system.accept()
                self.cost = cost
            else:
                system.revert()
            if not self.was_stopped:
                self._record(step, accepted)

            if is_last and hit_nan:
                return Outcome(False, "every step that would lower the cost makes a residual NaN")
            if is_last:
                return Outcome(True, "no step can lower the cost by more than the tolerance")
            if not accepted:
                system.linearize()
            if self.cost <= negligible or (
                not accepted and step.is_full and step.decrease <= system.rounding_cost()
            ):
                return Outcome(True, "what is left to gain is rounding error")
            if self.was_stopped:
                return Outcome(False, "the callback stopped it")

            gain, cheap_step = decrease / step.decrease if step.decrease > 0 else 1.0, None
            if accepted:
                failures, hit_nan = 0, False
                method.succeeded(step, gain)
            else:
                failures, hit_nan = failures + 1, not math.isfinite(cost)
                method.failed(step)
            if failures > _MOST_FAILURES_IN_A_ROW:
                return Outcome(False, "no step lowers the cost, however short")
            if is_small:  # only the undamped step shows whether this is the minimum
                method.loosen()
            elif accepted and step.is_full and abs(gain - 1) < 0.2 and decrease < self.cost:
                # Close to the minimum H hardly changes, and its factor can confirm convergence.
                cheap_step = system.solve_again(self.tolerance * self.cost)
        return Outcome(False, f"it reached max_iterations={last_number}")
