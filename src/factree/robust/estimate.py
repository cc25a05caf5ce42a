"""The values of a problem while a policy tries one choice of its factors after another."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from factree.batch.options import Options
from factree.batch.solver_choice import has_many_points, schur_system
from factree.core.between_factors import between_factors_of
from factree.core.problem import Problem
from factree.initialize.guesses import complete, completed
from factree.nonlinear.linear_solver import LinearSolver
from factree.nonlinear.minimizer import Descent
from factree.nonlinear.sparse_solver import Analysis, SparseSolver, analyze_problem
from factree.nonlinear.strategies import LevenbergMarquardt
from factree.nonlinear.timing import Stopwatch
from factree.robust.candidates import Candidates
from factree.robust.reckoning import Reckoning, on_anchors
from factree.robust.simulation import Simulation, Statistics
from factree.runtime.arrays import Floats, Mask

TOLERANCE = 1e-3
"""A test needs the cost only to a small part of what one false factor adds."""
_MOST_ITERATIONS = 15  # a fit that needs more has false factors in it
_SMALL_PROBLEM = 1000  # unknowns, up to which setting up a fit costs more than iterating it


class Estimate:
    """It starts from the guess, or from dead reckoning if closures may have bent that."""

    def __init__(self, candidates: Candidates, options: Options) -> None:
        whole = candidates.whole
        self.candidates = candidates
        self.threads = options.threads
        self.guess = completed(whole).values if options.initialize else complete(whole, None)
        self.values = self.guess
        links = between_factors_of(candidates.problem)
        closes_loops = any(
            candidates.mask[candidates.slices[link.batch_index]].any() for link in links
        )
        self.reckoning: Reckoning | None = None
        self.bridges = np.zeros_like(candidates.mask)
        if options.initialize and closes_loops and candidates.odometry.any():
            self.reckoning = Reckoning(candidates, self.guess)
            self.values, self.bridges, _ = self.reckoning.first()
        elif options.initialize:
            self.values = on_anchors(candidates, self.values)
        self.most_exchange_fits = math.inf
        """Of the local search among closures, for a caller that cannot wait."""
        self.cost = 0.0
        self.scale = 1.0
        """The real variance of the weighted residuals, as far as that is known."""
        self._last: tuple[Mask, Floats, Statistics] | None = None
        self._analysis: Analysis | None = None
        self._memory: Floats | None = None

    @cached_property
    def is_trajectory(self) -> bool:
        """Whether this is a trajectory, whose whole graph is cheap to factorise."""
        return bool(self.candidates.odometry.any()) and not has_many_points(self.candidates.problem)

    @cached_property
    def simulation(self) -> Simulation:
        return Simulation(self.candidates)

    def scales(self) -> Floats:
        """Each factor's real variance over its stated one."""
        return self.scale / self.candidates.weights

    def rescale(self, scales: Floats, odometry_scale: float = 1.0) -> None:
        """Weight the factors, so that a sensor that overrates itself does not bend the map.

        Trusted factors have no scale of their own. They take that of the loop closures, whose
        distances are partly theirs, or else the least. Trusted odometry takes `odometry_scale`
        times that.
        """
        candidates = self.candidates
        peers = candidates.is_closure if candidates.is_closure.any() else candidates.mask
        self.scale = float(scales[peers].min())
        trusted_weights = np.where(candidates.odometry, 1 / odometry_scale, 1.0)
        candidates.reweight(np.where(candidates.mask, self.scale / scales, trusted_weights))
        self._last = None

    def squares(self) -> Floats:
        """Each factor's whitened square, by its real noise."""
        return self.candidates.squares(self.values) / self.scale

    def truncated_cost(self) -> float:
        """The sum of the squares, in which no candidate counts for more than its limit."""
        limits = np.where(self.candidates.mask, self.candidates.limits(), np.inf)
        return float(np.minimum(self.squares(), limits).sum())

    def try_rival(self, start: Floats, policy: Callable[["Estimate"], Mask]) -> Mask | None:
        """Its inliers, if from `start` it lowers the truncated cost. Otherwise nothing changes."""
        values = self.values
        cost = self.truncated_cost()
        self.values = start
        inliers = policy(self)
        if self.truncated_cost() < cost:
            return inliers
        self.values = values
        return None

    def leave_one_out(self, chosen: Mask) -> Statistics:
        """Fit the chosen factors, and find each candidate's distance from the fit of the others."""
        last = self._last
        if last is None or last[1] is not self.values or not np.array_equal(last[0], chosen):
            system = self.sparse_solver(self.candidates.part(chosen))
            self.descend(system)
            last = self._last = chosen.copy(), self.values, self.simulation.run(system, chosen)
        return last[2]

    def sparse_solver(self, part: Problem) -> SparseSolver:
        """It takes over the storage of the last one."""
        self._analysis = analyze_problem(part, self.threads, self._analysis)
        system = SparseSolver(part, self._analysis, self.values, Stopwatch(""), self._memory)
        self._memory = system.cholesky.memory
        return system

    def descend(self, system: LinearSolver, *, is_rough: bool = False) -> None:
        """If `is_rough`, a large problem takes one step."""
        one_step = is_rough and system.unknown_count > _SMALL_PROBLEM
        descent = Descent(LevenbergMarquardt, TOLERANCE, 0.0, lambda i: one_step and i.accepted)
        descent.run(system, _MOST_ITERATIONS)
        self.values = system.values
        self.cost = descent.cost

    def fit(self, weights: Floats | Mask, *, is_rough: bool = False) -> None:
        """Move the values toward the optimum of the factors so weighted."""
        part = self.candidates.part(weights)
        system: LinearSolver
        if len(part.structure.sizes) == 0:
            return
        if has_many_points(part):
            _, system = schur_system(part, "auto", self.values, self.threads, Stopwatch(""))
        else:
            system = self.sparse_solver(part)
        self.descend(system, is_rough=is_rough)
