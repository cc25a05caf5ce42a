"""What the trust-region loop needs from a way of solving the linearised problem."""

from typing import NamedTuple, Protocol

from factree.errors import NumericalError
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats


class Step(NamedTuple):
    vector: Floats
    decrease: float  # of the cost, as the linear model predicts it
    is_full: bool  # whether it goes all the way to the model's minimum


class Pace(NamedTuple):
    """How boldly Levenberg-Marquardt goes. The defaults suit trajectories and curve fits."""

    first_damping: float = 0.0
    easing: float = 0.1  # the most that a good step multiplies the damping down by


CAUTIOUS = Pace(first_damping=1e-4, easing=1 / 3)
"""For many points: bold steps throw distant ones across their cameras, into other minima."""


class Conditioning(NamedTuple):
    """What a linear solver sees of the undamped system's rank."""

    has_free_direction: bool
    doubtful_count: int | None = 0  # of pivots that may be rounding error; None if it has none
    has_weak_points: bool = False  # which are always damped


class System(Protocol):
    """It holds accepted values and trial values. H and g belong to the last `linearize`."""

    pace: Pace

    def cost(self) -> float:
        """At the trial values."""

    def linearize(self) -> float:
        """At the trial values. Returns the cost, or NaN if a derivative is not finite."""

    def count_costs_over(self, least: float) -> float:
        """How many factors cost at least so much at the trial values."""

    def explain_failure(self) -> NumericalError:
        """Which factor made the last cost NaN or infinite."""

    def solve(self, damping: float) -> Step:
        """Minimise the model plus damping * x' diag(scale) x / 2."""

    def refine(self, step: Step, negligible: float) -> Step:
        """The last solve's step, made so exact that it misses no more than `negligible`."""

    def solve_again(self, worthwhile: float) -> Step | None:
        """The step for this g with the last solve's H, unless it promises over `worthwhile`."""

    def scale(self) -> Floats:
        """H's diagonal at the accepted values, or the largest that it has been at any."""

    def gradient(self) -> Floats: ...

    def curvature(self, vector: Floats) -> float:
        """vector' H vector"""

    def dot(self, left: Floats, right: Floats) -> float: ...

    def is_leap(self, vector: Floats) -> bool:
        """Whether the step just taken changed plain numbers by more than their own size, and
        with that how much they matter. A velocity that leaves zero does only the first."""

    def rounding_cost(self) -> float:
        """The cost that rounding the values to doubles can cause."""

    def require_determined(self) -> None:
        """Raise UnderconstrainedError if the last solve had to hold an unknown."""

    def retract(self, vector: Floats) -> None:
        """Move the trial values by a step."""

    def accept(self) -> None: ...

    def revert(self) -> None:
        """Set the trial values to the accepted ones."""


class WholeSystem(System, Protocol):
    """What a solve needs besides its iterations."""

    unknown_count: int
    clock: Stopwatch

    @property
    def values(self) -> Floats:
        """The accepted ones, in this process's memory."""

    def restart(self, values: Floats) -> None:
        """Make these the accepted and the trial values."""

    def conditioning(self) -> Conditioning:
        """At the accepted values, or a negligible step from them."""

    def rounding_costs(self) -> Floats:
        """Each unknown's part of `rounding_cost`."""

    def sum_by_variable(self, vector: Floats) -> Floats:
        """For each variable of the problem, in this process's memory, the sum of its entries."""


class PlacedSystem(WholeSystem, Protocol):
    """One that keeps its numbers elsewhere, as on a GPU, and chooses its own solver."""

    linear_solver: str
