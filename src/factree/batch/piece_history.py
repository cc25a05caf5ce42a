"""One history for parts of a problem that are solved one after another.

Its entry k is the sum over the parts of their own entries k, as if they had run side by side. So
an entry is known only when the last part reaches it, and the callback gets it then.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.nonlinear.minimizer import Iteration
from factree.runtime import thread_pool

STEP = np.dtype([("cost", float), ("predicted", float), ("accepted", bool)])


class MergedHistory:
    def __init__(
        self, constant_cost: float, began: float, callback: Callable[[Iteration], object] | None
    ) -> None:
        self.iterations: list[Iteration] = []
        self.cost = constant_cost
        """Of the parts so far, at their ends."""
        self.was_stopped = False
        self.is_calling_back = False
        """It stays set if the callback raises."""
        self._steps: NDArray[Any] = np.zeros(0, STEP)
        self._began = began
        self._callback = callback

    def add(self, steps: NDArray[Any], cost: float) -> None:
        """A part that has ended, at this cost."""
        if (more := len(steps) - len(self._steps)) > 0:
            self._steps = np.append(self._steps, np.array([(self.cost, 0, False)] * more, STEP))
        for field in ("cost", "predicted", "accepted"):
            self._steps[field][: len(steps)] += steps[field]
        self._steps["cost"][len(steps) :] += cost
        self.cost += cost

    def add_iterations(self, history: Sequence[Iteration], cost: float) -> None:
        steps = [(entry.cost, entry.predicted_decrease, entry.accepted) for entry in history]
        self.add(np.array(steps, STEP), cost)

    def _issue(self, cost: float = 0.0, predicted: float = 0.0, accepted: bool = False) -> None:
        """The next entry, with the step of a part that has not been added."""
        done = len(self.iterations)
        others = self._steps[done] if done < len(self._steps) else np.zeros((), STEP)[()]
        iteration = Iteration(
            done + 1,
            float(cost + (others["cost"] if done < len(self._steps) else self.cost)),
            float(predicted + others["predicted"]),
            bool(accepted or others["accepted"]),
            time.perf_counter() - self._began,
        )
        self.iterations.append(iteration)
        if self._callback is not None:
            self.is_calling_back = True
            self.was_stopped = bool(self._callback(iteration))
            self.is_calling_back = False

    def follow(self, iteration: Iteration) -> bool:
        """The callback for the last part."""
        self._issue(iteration.cost, iteration.predicted_decrease, iteration.accepted)
        return self.was_stopped

    def follow_together(
        self, descents: Sequence[Iterator[tuple[NDArray[Any], float]]], threads: int
    ) -> None:
        """Run and add the last parts. Each yields at most one step at a time, and its cost."""
        costs = np.zeros(len(descents))
        running = list(range(len(descents)))
        while running and not self.was_stopped:
            calls = thread_pool.map_items(lambda k: next(descents[k], None), running, threads)
            made = {k: call for k, call in zip(running, calls, strict=True) if call}
            running = list(made)
            costs[running] = [cost for _, cost in made.values()]
            steps = np.concatenate([np.zeros(0, STEP), *(steps for steps, _ in made.values())])
            if len(steps):
                self._issue(costs.sum(), steps["predicted"].sum(), bool(steps["accepted"].any()))
        for cost in costs.tolist():
            self.add(np.zeros(0, STEP), cost)

    def finish(self) -> None:
        """Issue the entries that are left, now that all the parts are added."""
        while len(self.iterations) < len(self._steps) and not self.was_stopped:
            self._issue()
