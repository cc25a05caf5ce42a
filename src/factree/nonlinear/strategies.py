"""The three ways to shorten a step that failed."""

import math
from collections.abc import Callable
from typing import Protocol

from factree.nonlinear.system import Step, System

_LEAST_DAMPING = 1e-16  # that a failure adds


class Method(Protocol):
    def propose(self) -> Step: ...

    def follow(self, step: Step) -> Step | None:
        """A step like this one from where it ended, if the method has such a thing."""

    def succeeded(self, step: Step, gain: float) -> None:
        """`gain` is the actual decrease over the predicted one."""

    def failed(self, step: Step) -> None: ...

    def loosen(self) -> None:
        """Let the next step go all the way."""


class LevenbergMarquardt:
    """After a failure it damps by as much as shortens that step by a set ratio.

    The damping that matters spans ten orders of magnitude between a curve fit and a long
    trajectory, so it is taken from the failed step's own curvature and not from a constant.
    """

    def __init__(self, system: System) -> None:
        self._system = system
        self._damping = system.pace.first_damping
        self._shortening = 2.0

    def propose(self) -> Step:
        return self._system.solve(self._damping)

    def follow(self, step: Step) -> Step | None:
        return self.propose()

    def succeeded(self, step: Step, gain: float) -> None:
        easing = 1 - (2 * min(gain, 1.0) - 1) ** 3  # Nielsen, 1999
        self._damping *= max(self._system.pace.easing, easing)
        self._shortening = 2.0

    def failed(self, step: Step) -> None:
        system = self._system
        length = system.dot(step.vector * system.scale(), step.vector)
        stiffness = 2 * step.decrease / length - self._damping if 0 < length < math.inf else 1.0
        self._damping += (self._shortening - 1) * max(stiffness, self._damping, _LEAST_DAMPING)
        self._shortening *= 2

    def loosen(self) -> None:
        """If that step fails, it is far too long: the last one that held was negligible."""
        self._damping = 0.0
        self._shortening = 4.0


class GaussNewton:
    """Takes the undamped step, and halves it while it fails."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._fraction = 1.0
        self._newton: Step | None = None

    def propose(self) -> Step:
        if self._newton is None:
            self._newton = self._system.solve(0.0)
            self._system.require_determined()
        fraction = self._fraction
        (vector, decrease, _) = self._newton
        return Step(fraction * vector, fraction * (2 - fraction) * decrease, fraction == 1)

    def follow(self, step: Step) -> Step | None:
        return self._system.solve(0.0) if step.is_full else None

    def succeeded(self, step: Step, gain: float) -> None:
        self.loosen()

    def failed(self, step: Step) -> None:
        self._fraction /= 2

    def loosen(self) -> None:
        self._newton = None
        self._fraction = 1.0


class DogLeg:
    """Powell's method: bends the undamped step toward the gradient to stay within a radius."""

    def __init__(self, system: System, radius: float = math.inf) -> None:
        self._system = system
        self.radius = radius
        self._newton: Step | None = None

    def _length(self, step: Step) -> float:
        return math.sqrt(self._system.dot(step.vector * self._system.scale(), step.vector))

    def propose(self) -> Step:
        system = self._system
        radius = self.radius
        newton = self._newton = self._newton or system.solve(0.0)
        if radius == math.inf or self._length(newton) <= radius:
            return newton
        gradient = system.gradient()
        scale = system.scale()
        downhill = -gradient / scale
        slope = -system.dot(gradient, downhill)  # also the square of its scaled length
        reach = slope / max(system.curvature(downhill), 1e-300)
        if reach * math.sqrt(slope) >= radius:
            vector = downhill * (radius / math.sqrt(slope))
        else:
            corner = reach * downhill
            leg = newton.vector - corner
            square = system.dot(leg * scale, leg)
            along = system.dot(leg * scale, corner)
            room = radius * radius - reach * reach * slope
            vector = corner + leg * (room / (along + math.sqrt(along * along + square * room)))
        return Step(vector, -system.dot(gradient, vector) - system.curvature(vector) / 2, False)

    def follow(self, step: Step) -> Step | None:
        return self._system.solve(0.0) if step.is_full else None

    def succeeded(self, step: Step, gain: float) -> None:
        if gain < 0.25:
            self.radius = self._length(step) / 2
        elif gain > 0.75 and self.radius < math.inf:
            self.radius = max(self.radius, 3 * self._length(step))
        self._newton = None

    def failed(self, step: Step) -> None:
        self.radius = min(self.radius, self._length(step), 1e150) / 4

    def loosen(self) -> None:
        self._newton = None
        self.radius = math.inf


METHODS: dict[str, Callable[[System], Method]] = {
    "levenberg-marquardt": LevenbergMarquardt,
    "gauss-newton": GaussNewton,
    "dog-leg": DogLeg,
}
