"""A start for a graph with mixtures or switches, which no false hypothesis has bent.

It comes from a spanning tree of the hypotheses, and then from those that agree with each other.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.core.group import Handle
from factree.core.hypotheses import certain_batches, with_batches, wrapped_hypotheses
from factree.core.odometry import steps_of, trajectory_ranks
from factree.core.problem import Batch, Problem
from factree.core.spanning_tree import SpanningTree
from factree.core.table import FIXED
from factree.nonlinear.evaluator import Evaluator
from factree.robust.candidates import Candidates
from factree.robust.estimate import TOLERANCE, Estimate
from factree.robust.policies import apply_default_policy
from factree.robust.scale import at_estimated_scales
from factree.runtime.arrays import Floats

Solver: TypeAlias = Callable[[Problem, Options], Solution]

_MOST_TREES = 16  # each takes a solve


def _rival_hypotheses(problem: Problem) -> Iterator[Batch]:
    """All but null ones. A consensus grows from odometry, so a step gives only its winner."""
    ranks = trajectory_ranks(problem)
    for hypotheses in wrapped_hypotheses(problem):
        winners = hypotheses.costs(problem.values).argmin(axis=1)
        for number, component in enumerate(hypotheses.components):
            has_lost = steps_of(component, ranks)[0] & (winners != number)
            yield component.take(np.flatnonzero(~(hypotheses.is_null[:, number] | has_lost)))


def _consensus_values(problem: Problem, threads: int) -> Floats:
    """The fit of the inliers, when each hypothesis is a candidate by itself."""
    certain = certain_batches(problem)
    plain = with_batches(problem, [*certain, *_rival_hypotheses(problem)])
    if len(plain.batches) == len(certain):
        return problem.values
    candidates = Candidates(plain, [Handle(batch.group, batch.rows_in_group) for batch in certain])
    estimate = Estimate(candidates, Options(threads=threads))
    with np.errstate(all="ignore"):  # a factor that overflows is simply rejected
        estimate.fit(at_estimated_scales(estimate, lambda own: apply_default_policy(own)[1]))
    return estimate.values


class Starts:
    """The problem's values are the guess, and must be complete."""

    def __init__(self, problem: Problem, threads: int, solve: Solver) -> None:
        self._problem = problem
        self._options = Options(threads=threads)  # the caller's are meant for the final fits
        self._solve = solve
        self._hypotheses = wrapped_hypotheses(problem)

    def cost(self, values: Floats) -> float:
        return Evaluator(self._problem, values, 1).cost()

    def _is_better(self, values: Floats, others: Floats) -> bool:
        return self.cost(values) < self.cost(others) * (1 - TOLERANCE)

    def with_best_switches(self, values: Floats) -> Floats:
        """The optimum of the switches, with all other variables constant."""
        problem = self._problem
        is_switch = np.zeros(len(problem.flags), np.bool_)
        for hypotheses in self._hypotheses:
            is_switch[hypotheses.batch.members()[-1]] |= hypotheses.has_switches
        if not is_switch.any():
            return values
        own = (b.take(np.flatnonzero(is_switch[b.members()].any(axis=0))) for b in problem.batches)
        flags = problem.flags | ~is_switch * np.uint8(FIXED)
        on_switches = replace(with_batches(problem, own), values=values, flags=flags)
        return self._solve(on_switches, self._options._replace(initialize=False)).values

    def _from_tree(self, batches: list[Batch]) -> Floats:
        solution = self._solve(with_batches(self._problem, batches), self._options)
        return self.with_best_switches(solution.values)

    def _from_best_tree(self) -> Floats:
        """A false edge would hold two parts of the map askew for good, so others are tried too."""
        tree = SpanningTree(self._problem)
        tries = max(1, *(len(own.components) - 1 for own in self._hypotheses))
        edges = tree.edges().tolist()
        best = self._from_tree(tree.batches())
        if len(edges) * tries > _MOST_TREES:
            return best
        choices = [tree.replacements(edge, tries) for edge in edges]
        if math.prod(map(len, choices)) <= _MOST_TREES:  # then all of them, not one by one
            choices = [[sum(own, ()) for own in itertools.product(*choices)]]
        best_avoided: tuple[int, ...] = ()
        for choice in choices:
            for avoided in [best_avoided + own for own in choice[1:]]:
                if self._is_better(rival := self._from_tree(tree.batches(avoided)), best):
                    best = rival
                    best_avoided = avoided
        return best

    def better_than_guess(self) -> Floats | None:
        from_tree = replace(self._problem, values=self._from_best_tree())
        start = self.with_best_switches(_consensus_values(from_tree, self._options.threads))
        guess = self.with_best_switches(self._problem.values)
        return start if self._is_better(start, guess) else None
