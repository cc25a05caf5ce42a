"""The values of a problem while a method tries one choice of its factors after another."""

from factree.batch.choice import has_many_points, schur_system
from factree.batch.guesses import NO_ROOTS, Mask, apply_guesses, chains_of, complete, completed
from factree.batch.methods import LevenbergMarquardt
from factree.batch.options import Options
from factree.batch.sparse_system import Analysis, SparseSystem, analyze_problem
from factree.batch.system import WholeSystem
from factree.batch.timing import Stopwatch
from factree.batch.trust_region import Descent
from factree.elimination.forest import grow_forest
from factree.linear.front import Floats
from factree.model.links import links_of
from factree.model.problem import Problem
from factree.robust.suspects import Suspects

# A verdict needs the cost only to a small part of what one false factor adds.
_TOLERANCE, _MOST_ITERATIONS = 1e-3, 15
_SMALL_PROBLEM = 1000  # unknowns


def _dead_reckoning(suspects: Suspects, guess: Floats) -> Floats:
    """A guess may be a map that false closures have bent, and odometry cannot be."""
    values, odometry = guess.copy(), suspects.part(suspects.odometry)
    placed = odometry.pinned()
    for chain in chains_of(odometry, links_of(odometry)):
        forest = grow_forest(chain.a, chain.b, chain.anchors(), NO_ROOTS)
        chain.follow(forest, values)
        placed[chain.a] = placed[chain.b] = True
    apply_guesses(suspects.problem, values, placed)  # landmarks move with the poses that saw them
    return values


class Estimate:
    def __init__(self, suspects: Suspects, options: Options) -> None:
        whole, self.suspects, self.threads = suspects.whole, suspects, options.threads
        self.guess = completed(whole).values if options.initialize else complete(whole, None)
        self.values, links = self.guess, links_of(suspects.problem)
        closes_loops = any(suspects.mask[suspects.slices[link.run]].any() for link in links)
        if options.initialize and closes_loops and suspects.odometry.any():
            self.values = _dead_reckoning(suspects, self.guess)
        self.cost = 0.0
        self._analysis: Analysis | None = None
        self._memory: Floats | None = None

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
        self.values, self.cost = system.values, descent.cost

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
