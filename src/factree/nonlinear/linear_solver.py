"""The interface of a linear solver, which minimises the quadratic model g'x + x'Hx / 2."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from factree.errors import NumericalError
from factree.factors.advice import failure_advice
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.state import State
from factree.runtime.arrays import Floats

TIGHTEST_FORCING = 1e-4


class Step(NamedTuple):
    vector: Floats
    decrease: float  # of the cost, as the model predicts it
    is_full: bool  # whether it goes all the way to the model's minimum


class Conditioning(NamedTuple):
    """What a linear solver sees of the rank of H."""

    has_free_direction: bool
    doubtful_count: int | None = 0  # of pivots that may be rounding error; None without pivots
    has_weak_points: bool = False  # whose blocks are so ill-conditioned that they are regularised


class LinearSolver(ABC):
    """H and g of a `State`, and the steps that they give. How far to step is not its concern.

    It linearises too, because the factors' kernels write straight into its own form of H.
    """

    name: str
    """As in `Solution.linear_solver`."""
    state: State
    regularization = 0.0
    """The damping that it needs against its own rounding. A step with no more is a full one."""

    @abstractmethod
    def linearize(self) -> float:
        """Find H and g at the trial values. Returns the cost, or NaN if they are not finite."""

    @abstractmethod
    def gradient(self) -> Floats: ...

    @abstractmethod
    def diagonal(self) -> Floats: ...

    @abstractmethod
    def curvature(self, vector: Floats) -> float:
        """vector' H vector"""

    @abstractmethod
    def dot(self, left: Floats, right: Floats) -> float: ...

    @abstractmethod
    def solve(self, damping: float, forcing: float = TIGHTEST_FORCING) -> Step:
        """Minimise the model plus damping * x' diag(scale) x / 2.

        An iterative solver may stop early, and the sooner the larger the forcing term is.
        """

    @abstractmethod
    def conditioning(self) -> Conditioning:
        """At the accepted values, or a negligible step from them."""

    def refine(self, step: Step, negligible: float) -> Step:
        """The last solve's step, made so exact that it misses no more than `negligible`."""
        return step

    def solve_again(self, most_decrease: float) -> Step | None:
        """The step for this g with the last solve's H, if that is cheap and promises no more."""
        return None

    def is_determined(self) -> bool:
        """Whether the last solve found a step for every unknown. One that regularises does."""
        return True

    def diagonals(self) -> tuple[Floats, Floats]:
        """Of H before the step on trial, and after it."""
        after = self.diagonal()
        return self.scale(), self.state.xp.where(after > 0, after, 1.0)

    @property
    def values(self) -> Floats:
        """The accepted ones, in this process's memory."""
        return self.state.to_host(self.state.accepted)

    @property
    def unknown_count(self) -> int:
        return self.state.unknown_count

    def restart(self, values: Floats) -> None:
        self.state.restart(values)

    def scale(self) -> Floats:
        return self.state.scale(self.diagonal)

    def rounding_cost(self) -> float:
        """The cost that rounding the values to doubles can cause."""
        return self.state.processes.total(float(self.state.rounding_costs(self.diagonal()).sum()))

    def explain_failure(self) -> NumericalError:
        """Name the factor that made the last linearisation NaN or infinite."""
        trial = self.state.to_host(self.state.trial)
        return NumericalError(f"{self._blame(trial)}{failure_advice(self.state.problem, trial)}")

    def _blame(self, trial: Floats) -> NumericalError:
        return Evaluator(self.state.problem, trial, 1).blame()
