"""The trust-region strategies: how long a step to try, and how exactly to solve for it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from factree.nonlinear.linear_solver import TIGHTEST_FORCING, LinearSolver, Step
from factree.runtime.arrays import Floats

LEAST_DAMPING = 1e-16  # that a failure adds
LEAST_RATIO = 0.1  # of the damping after a good step to that before it
# Bold steps throw distant points across their cameras, into other minima.
FIRST_DAMPING_OF_POINTS = 1e-4
LEAST_RATIO_OF_POINTS = 1 / 3
_SLIGHT_DAMPING = 1e-9
_LOOSEST_FORCING = 0.1


class Strategy(ABC):
    damping = 0.0

    def __init__(self, solver: LinearSolver) -> None:
        self._solver = solver
        self._full_forcing = _LOOSEST_FORCING / 2

    def _solve(self) -> Step:
        """The less a step is damped, the more exactly it is solved for, and each undamped one more
        exactly than the last. Eisenstat and Walker's terms are slower on bundles."""
        if self.damping > self._solver.regularization:
            forcing = _LOOSEST_FORCING if self.damping > _SLIGHT_DAMPING else _LOOSEST_FORCING / 8
        else:
            forcing = self._full_forcing = max(self._full_forcing / 4, TIGHTEST_FORCING)
        return self._solver.solve(self.damping, forcing)

    def _squared_length(self, vector: Floats) -> float:
        return self._solver.dot(vector * self._solver.scale(), vector)

    @abstractmethod
    def propose(self) -> Step: ...

    def follow(self, step: Step) -> Step | None:
        """A step like this one from where it ended, if the strategy has such a thing."""
        return self._solve() if step.is_full else None

    @abstractmethod
    def succeeded(self, step: Step, gain_ratio: float) -> None:
        """`gain_ratio` is the actual decrease over the predicted one."""

    @abstractmethod
    def failed(self, step: Step) -> None: ...

    @abstractmethod
    def loosen(self) -> None:
        """Let the next step go all the way."""


class LevenbergMarquardt(Strategy):
    """After a failure it damps by as much as shortens that step by a set ratio.

    The damping that matters spans ten orders of magnitude between a curve fit and a long
    trajectory, so it is taken from the failed step's own curvature and not from a constant.
    """

    def __init__(self, solver: LinearSolver) -> None:
        super().__init__(solver)
        self._shortening = 2.0
        self._least_ratio = LEAST_RATIO
        if solver.state.has_many_points:
            self.damping = FIRST_DAMPING_OF_POINTS
            self._least_ratio = LEAST_RATIO_OF_POINTS

    def propose(self) -> Step:
        return self._solve()

    def follow(self, step: Step) -> Step:
        return self._solve()

    def succeeded(self, step: Step, gain_ratio: float) -> None:
        """Nielsen's rule (1999)."""
        self.damping *= max(self._least_ratio, 1 - (2 * min(gain_ratio, 1.0) - 1) ** 3)
        self._shortening = 2.0

    def failed(self, step: Step) -> None:
        square = self._squared_length(step.vector)
        curvature = 2 * step.decrease / square - self.damping if 0 < square < math.inf else 1.0
        self.damping += (self._shortening - 1) * max(curvature, self.damping, LEAST_DAMPING)
        self._shortening *= 2

    def loosen(self) -> None:
        """If that step fails, it is far too long: the last one that held was negligible."""
        self.damping = 0.0
        self._shortening = 4.0


class GaussNewton(Strategy):
    """Takes the undamped step, and halves it while it fails."""

    def __init__(
        self, solver: LinearSolver, if_singular: Callable[[LinearSolver], None] = lambda _: None
    ) -> None:
        """`if_singular` may raise an error that says why there is no such step."""
        super().__init__(solver)
        self._if_singular = if_singular
        self._newton: Step | None = None
        self._fraction = 1.0

    def propose(self) -> Step:
        if self._newton is None:
            self._newton = self._solve()
            if not self._solver.is_determined():
                self._if_singular(self._solver)
        fraction = self._fraction
        decrease = fraction * (2 - fraction) * self._newton.decrease
        return Step(fraction * self._newton.vector, decrease, fraction == 1)

    def succeeded(self, step: Step, gain_ratio: float) -> None:
        self.loosen()

    def failed(self, step: Step) -> None:
        self._fraction /= 2

    def loosen(self) -> None:
        self._newton = None
        self._fraction = 1.0


class DogLeg(Strategy):
    """Powell's method: bends the undamped step toward the gradient to stay within a radius."""

    def __init__(self, solver: LinearSolver) -> None:
        super().__init__(solver)
        self._newton: Step | None = None
        self._radius = math.inf

    def _length(self, step: Step) -> float:
        return math.sqrt(self._squared_length(step.vector))

    def propose(self) -> Step:
        solver = self._solver
        radius = self._radius
        newton = self._newton = self._newton or self._solve()
        if radius == math.inf or self._length(newton) <= radius:
            return newton
        gradient = solver.gradient()
        scale = solver.scale()
        downhill = -gradient / scale
        slope = -solver.dot(gradient, downhill)  # also the square of its scaled length
        reach = slope / max(solver.curvature(downhill), 1e-300)
        if reach * math.sqrt(slope) >= radius:
            vector = downhill * (radius / math.sqrt(slope))
        else:
            cauchy_point = reach * downhill
            leg = newton.vector - cauchy_point
            square = solver.dot(leg * scale, leg)
            along = solver.dot(leg * scale, cauchy_point)
            room = radius * radius - reach * reach * slope
            fraction = room / (along + math.sqrt(along * along + square * room))
            vector = cauchy_point + leg * fraction
        return Step(vector, -solver.dot(gradient, vector) - solver.curvature(vector) / 2, False)

    def succeeded(self, step: Step, gain_ratio: float) -> None:
        if gain_ratio < 0.25:
            self._radius = self._length(step) / 2
        elif gain_ratio > 0.75 and self._radius < math.inf:
            self._radius = max(self._radius, 3 * self._length(step))
        self._newton = None

    def failed(self, step: Step) -> None:
        self._radius = min(self._radius, self._length(step), 1e150) / 4

    def loosen(self) -> None:
        self._newton = None
        self._radius = math.inf


METHODS: dict[str, Callable[[LinearSolver], Strategy]] = {
    "levenberg-marquardt": LevenbergMarquardt,
    "gauss-newton": GaussNewton,
    "dog-leg": DogLeg,
}
