"""Minimises the chordal objective over poses that are lifted to a space of `rank` dimensions.

A lifted pose's block has `rank` columns: its first rows are orthonormal, and the last, if it has a
translation, is free. At the rank of the graph's own dimension, ordinary poses take their place.
"""

import functools
from typing import Any, ClassVar, Self

import numpy as np

from factree.autodiff.scalars import cos, sin, unstack
from factree.certificate.objective import Edges, residual_column
from factree.core.annotations import Parameter
from factree.core.factor import FactorKind
from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.problem import Problem
from factree.core.variables import Variables
from factree.geometry.manifold import Manifold
from factree.geometry.spaces import Space, Vec, space_of
from factree.marginals.adjoint import chord_step, factorize_hessian
from factree.nonlinear.minimizer import Descent
from factree.nonlinear.sparse_solver import Analysis, SparseSolver, analyze_problem
from factree.nonlinear.strategies import LevenbergMarquardt
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats

_TOLERANCE = 1e-10  # well below the gap that a certificate allows
_ITERATION_LIMITS = (
    2,
    3,
    10,
    20,
    40,
    500,
)  # of Levenberg-Marquardt, between tries of Newton's method
_MOST_NEWTON_STEPS = 20


class _LiftedPose(Manifold):
    """Stored, by rows: the block, then rows that complete its orthonormal ones to a basis.

    Those give the Stiefel manifold a chart: a step turns each orthonormal row toward later rows.
    """

    dimension: ClassVar[int]
    height: ClassVar[int]
    rank: ClassVar[int]

    def _stored_rows(self) -> list[list[Any]]:
        parts = self.components
        return [list(parts[first : first + self.rank]) for first in range(0, self.size, self.rank)]

    def rows(self) -> list[tuple[Any, ...]]:
        """Those of [R t], as a group gives them."""
        return list(zip(*self._stored_rows()[: self.height], strict=True))

    def retract(self, delta: Any) -> Self:
        steps = iter(unstack(delta))
        rows = self._stored_rows()
        basis = rows[: self.dimension] + rows[self.height :]
        for first in range(self.dimension):
            for second in range(first + 1, self.rank):
                angle = next(steps)
                pairs = list(zip(basis[first], basis[second], strict=True))
                basis[first][:] = [cos(angle) * u + sin(angle) * v for u, v in pairs]
                basis[second][:] = [cos(angle) * v - sin(angle) * u for u, v in pairs]
        for translation in rows[self.dimension : self.height]:
            translation[:] = [entry + next(steps) for entry in translation]
        return self.of([entry for row in rows for entry in row])


@functools.cache
def _lifted_space(dimension: int, height: int, rank: int) -> Space:
    translations = height - dimension
    numbers = {
        "dimension": dimension,
        "height": height,
        "rank": rank,
        "size": (rank + translations) * rank,
        "dim": height * rank - dimension * (dimension + 1) // 2,
    }
    return space_of(type(f"LiftedPose_{dimension}_{height}_{rank}", (_LiftedPose,), numbers))


@functools.cache
def _chordal_factor(space: Space, dimension: int, height: int, rank: int) -> FactorKind:
    def chordal(a: Any, b: Any, transform: Any, roots: Any) -> list[Any]:
        pairs = zip(a.rows()[:rank], b.rows()[:rank], strict=True)
        return [residual_column(*pair, list(transform), list(roots), dimension) for pair in pairs]

    spaces = {"a": space, "b": space, "transform": Vec(height * height), "roots": Vec(height)}
    parameters = [Parameter(name, (own,), None) for name, own in spaces.items()]
    return FactorKind(chordal, parameters, None, {})


def _newton(system: SparseSolver, cost: float) -> bool:
    """Whether Newton's method converges, with a positive Hessian and no step uphill."""
    state = system.state
    scale = system.diagonal()

    def move_by(step: Floats) -> bool:
        nonlocal cost
        state.retract(step)
        if is_lower := (trial_cost := state.cost()) < cost:
            state.accept()
            cost = trial_cost
        return is_lower

    for _ in range(_MOST_NEWTON_STEPS):
        pivots = factorize_hessian(system, state.held, scale)
        if pivots.held_count:
            break
        has_gained = move_by(system.cholesky.solve())
        # A step along a curved valley climbs its wall, and the same factor leads down again.
        correction, decrease = chord_step(system, state.held)
        has_gained |= move_by(correction)
        state.revert()
        if pivots.square / 2 <= _TOLERANCE * cost or (has_gained and decrease <= _TOLERANCE * cost):
            return True
        if not has_gained:
            break
    return False


class Minimizer:
    """Finds local minima of a connected graph's objective. The first pose stays where it is."""

    def __init__(self, edges: Edges, threads: int, earlier: Analysis | None) -> None:
        self._edges = edges
        self._threads = threads
        self._analysis = earlier

    def _problem(self, space: Space, stored: Floats, rank: int) -> Problem:
        edges = self._edges
        edge_count, height = edges.roots.shape
        poses = Variables("pose", space)
        graph = Graph()
        graph.set(poses[: len(stored)], space.from_rows(stored))
        graph.fix(poses[0])
        chordal = _chordal_factor(space, edges.dimension, height, rank)
        data = edges.transforms.reshape(edge_count, -1), edges.roots
        graph.add(chordal(poses[edges.a], poses[edges.b], *data, noise=Noise.sigma(1.0)))
        return Problem.of(graph)

    def _descend(self, space: Space, stored: Floats, rank: int) -> tuple[Floats, float]:
        """Gauss-Newton steps are safe but slow here, so Newton's take over as soon as they work."""
        problem = self._problem(space, stored, rank)
        self._analysis = analyze_problem(problem, self._threads, self._analysis)
        system = SparseSolver(problem, self._analysis, problem.values, Stopwatch(""))
        with np.errstate(all="ignore"):  # a step that overflows simply fails
            for limit in _ITERATION_LIMITS:
                descent = Descent(LevenbergMarquardt, _TOLERANCE)
                if descent.run(system, limit).converged or _newton(system, descent.cost):
                    break
        return system.values.reshape(stored.shape), 2 * system.state.cost()

    def ordinary(self, poses: Any) -> tuple[Any, float]:
        """The minimum below these poses, and its objective."""
        space = self._edges.space
        stored, objective = self._descend(space, poses.params, self._edges.dimension)
        return space.from_rows(stored), objective

    def lifted(self, blocks: Floats) -> tuple[Floats, float]:
        """The same for the blocks of lifted poses."""
        count, height, rank = blocks.shape
        size = self._edges.dimension
        basis = np.linalg.qr(blocks[:, :size].swapaxes(-1, -2), mode="complete").Q.swapaxes(-1, -2)
        start = np.concatenate([blocks, basis[:, size:]], axis=1).reshape(count, -1)
        stored, objective = self._descend(_lifted_space(size, height, rank), start, rank)
        return stored.reshape(count, -1, rank)[:, :height], objective
