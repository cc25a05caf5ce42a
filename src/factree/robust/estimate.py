"""The values of a problem while a method tries one choice of its factors after another."""

from functools import cached_property

import numpy as np

from factree.batch.options import Options
from factree.batch.solver_choice import has_many_points, schur_system
from factree.core.between_factors import links_of
from factree.core.problem import Problem
from factree.initialize.guesses import NO_ROOTS, apply_guesses, chains_of, complete, completed
from factree.nonlinear.minimizer import Descent
from factree.nonlinear.sparse_system import Analysis, SparseSystem, analyze_problem
from factree.nonlinear.strategies import LevenbergMarquardt
from factree.nonlinear.system import WholeSystem
from factree.nonlinear.timing import Stopwatch
from factree.robust.candidates import Suspects
from factree.robust.simulation import Simulation, Verdicts
from factree.runtime.arrays import Floats, Mask
from factree.symbolic.forest import grow_forest

# A verdict needs the cost only to a small part of what one false factor adds.
_TOLERANCE = 1e-3
_MOST_ITERATIONS = 15
_SMALL_PROBLEM = 1000  # unknowns


def _dead_reckoning(suspects: Suspects, guess: Floats) -> Floats:
    """A guess may be a map that false closures have bent, and odometry cannot be."""
    values = guess.copy()
    odometry = suspects.part(suspects.odometry)
    placed = odometry.pinned()
    for chain in chains_of(odometry, links_of(odometry)):
        forest = grow_forest(chain.a, chain.b, chain.anchors(), NO_ROOTS)
        chain.follow(forest, values)
        placed[chain.a] = placed[chain.b] = True
    apply_guesses(suspects.problem, values, placed)  # landmarks move with the poses that saw them
    return values


class Estimate:
    def __init__(self, suspects: Suspects, options: Options) -> None:
        whole = suspects.whole
        self.suspects = suspects
        self.threads = options.threads
        self.guess = completed(whole).values if options.initialize else complete(whole, None)
        self.values = self.guess
        links = links_of(suspects.problem)
        closes_loops = any(suspects.mask[suspects.slices[link.run]].any() for link in links)
        if options.initialize and closes_loops and suspects.odometry.any():
            self.values = _dead_reckoning(suspects, self.guess)
        self.cost = 0.0
        self.scale = 1.0
        """The real variance of the weighted residuals, as far as that is known."""
        self._judged: tuple[Mask, Floats, Verdicts] | None = None
        self._analysis: Analysis | None = None
        self._memory: Floats | None = None

    @cached_property
    def can_judge(self) -> bool:
        """Whether this is a trajectory, whose whole graph is cheap to factorise."""
        return bool(self.suspects.odometry.any()) and not has_many_points(self.suspects.problem)

    @cached_property
    def simulation(self) -> Simulation:
        return Simulation(self.suspects)

    def scales(self) -> Floats:
        """Each factor's real variance over its stated one."""
        return self.scale / self.suspects.weights

    def rescale(self, scales: Floats) -> None:
        """Weight the factors, so that a sensor that overrates itself does not bend the map.

        Trusted factors have no scale of their own. They take that of the loop closures, whose
        distances are partly theirs, or else the least.
        """
        suspects = self.suspects
        peers = suspects.is_closure if suspects.is_closure.any() else suspects.mask
        self.scale = float(scales[peers].min())
        suspects.reweight(np.where(suspects.mask, self.scale / scales, 1.0))
        self._judged = None

    def squares(self) -> Floats:
        """Each factor's whitened square, by its real noise."""
        return self.suspects.squares(self.values) / self.scale

    def judge(self, chosen: Mask) -> Verdicts:
        """Fit the chosen factors, and find each suspect's distance from the fit of the others."""
        last = self._judged
        if last is None or last[1] is not self.values or not np.array_equal(last[0], chosen):
            system = self.sparse_system(self.suspects.part(chosen))
            self.descend(system)
            last = self._judged = chosen.copy(), self.values, self.simulation.run(system, chosen)
        return last[2]

    def sparse_system(self, part: Problem) -> SparseSystem:
        """It takes over the storage of the last one."""
        self._analysis = analyze_problem(part, self.threads, self._analysis)
        system = SparseSystem(part, self._analysis, self.values, Stopwatch(""), self._memory)
        self._memory = system.cholesky.memory
        return system

    def descend(self, system: WholeSystem, *, hurried: bool = False) -> None:
        """If `hurried`, a large problem takes one step."""
        one_step = hurried and system.unknown_count > _SMALL_PROBLEM
        descent = Descent(LevenbergMarquardt, _TOLERANCE, 0.0, lambda i: one_step and i.accepted)
        descent.run(system, _MOST_ITERATIONS)
        self.values = system.values
        self.cost = descent.cost

    def fit(self, weights: Floats | Mask, *, hurried: bool = False) -> None:
        """Move the values toward the optimum of the factors so weighted."""
        part = self.suspects.part(weights)
        system: WholeSystem
        if len(part.structure.sizes) == 0:
            return
        if has_many_points(part):
            _, system = schur_system(part, "auto", self.values, self.threads, Stopwatch(""))
        else:
            system = self.sparse_system(part)
        self.descend(system, hurried=hurried)
