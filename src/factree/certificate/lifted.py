"""Minimises the chordal objective over poses that are lifted to a space of `rank` dimensions.

A lifted pose's block has `rank` columns: its first rows are orthonormal, and the last, if it has a
translation, is free. At the rank of the graph's own dimension it is an ordinary pose.
"""

import functools
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from factree.autodiff.scalars import cos, sin, unstack
from factree.batch.options import Options
from factree.batch.solver import solve_batch
from factree.certificate.objective import Edges
from factree.core.annotations import Parameter
from factree.core.factor import FactorKind
from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.problem import Problem
from factree.core.variables import Variables
from factree.geometry.manifold import Manifold
from factree.geometry.matrices import dot
from factree.geometry.spaces import Vec, space_of
from factree.marginals.adjoint import factorize_hessian
from factree.nonlinear.sparse_solver import SparseSolver, analyze_problem
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats

_TOLERANCE = 1e-10  # well below the gap that a certificate allows
_ITERATION_LIMITS = (3, 10, 40, 500)  # of Levenberg-Marquardt, between tries of Newton's method
_MOST_NEWTON_STEPS = 20


class _LiftedPose(Manifold):
    """Stored, by rows: the block, then rows that complete its orthonormal ones to a basis.

    Those give the Stiefel manifold a chart: a step turns each orthonormal row toward later rows.
    """

    dimension: ClassVar[int]
    height: ClassVar[int]
    rank: ClassVar[int]

    def rows(self) -> list[list[Any]]:
        parts = self.components
        return [list(parts[first : first + self.rank]) for first in range(0, self.size, self.rank)]

    def retract(self, delta: Any) -> Self:
        steps = iter(unstack(delta))
        rows = self.rows()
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
def _model(dimension: int, height: int, rank: int) -> tuple[Variables, FactorKind]:
    translations = height - dimension
    numbers = {
        "dimension": dimension,
        "height": height,
        "rank": rank,
        "size": (rank + translations) * rank,
        "dim": height * rank - dimension * (dimension + 1) // 2,
    }
    pose = type(f"LiftedPose_{dimension}_{height}_{rank}", (_LiftedPose,), numbers)

    def chordal(a: _LiftedPose, b: _LiftedPose, transform: Any) -> list[Any]:
        """`transform` has the first `dimension` columns of T', by rows."""
        blocks = a.rows(), b.rows()
        columns = list(zip(*blocks[0][:dimension], strict=True))
        errors = []
        for row, (start, end) in enumerate(zip(*blocks, strict=True)):
            if row < height:
                weights = list(transform[row * dimension : (row + 1) * dimension])
                moves = end if row < dimension else [v - u for u, v in zip(start, end, strict=True)]
                errors += [m - dot(weights, c) for m, c in zip(moves, columns, strict=True)]
        return errors

    spaces = {"a": space_of(pose), "b": space_of(pose), "transform": Vec(height * dimension)}
    parameters = [Parameter(name, (space,), None) for name, space in spaces.items()]
    return Variables("lifted", pose), FactorKind(chordal, parameters, None, {})


def _newton(system: SparseSolver) -> bool:
    """Whether Newton's method converges, with a positive Hessian and no step uphill."""
    state = system.state
    cost = system.linearize()
    scale = system.cholesky.diagonal()
    for _ in range(_MOST_NEWTON_STEPS):
        pivots = factorize_hessian(system, state.held, scale)
        if pivots.held_count:
            break
        if pivots.square / 2 <= _TOLERANCE * cost:
            return True
        state.retract(system.cholesky.solve())
        if not (lower := state.cost()) < cost:
            break
        cost = lower
        state.accept()
    return False


def _descend(problem: Problem, threads: int) -> Floats:
    """Gauss-Newton steps are safe but slow here, so Newton's take over as soon as they work."""
    analysis = analyze_problem(problem, threads)
    system = SparseSolver(problem, analysis, problem.values, Stopwatch(""))
    options = Options(linear_solver="cholesky", initialize=False, threads=threads, earlier=analysis)
    for limit in _ITERATION_LIMITS:
        if _newton(system):
            break
        own = options._replace(max_iterations=limit, tolerance=_TOLERANCE)
        solution = solve_batch(replace(problem, values=system.state.accepted.copy()), own)
        system.restart(solution.values)
        if solution.converged:
            break
    return system.state.accepted


def minimize(edges: Edges, blocks: Floats, threads: int) -> Floats:
    """The local minimum below these blocks, of a connected graph. The first block stays."""
    count, height, rank = blocks.shape
    size = edges.dimension
    poses, chordal = _model(size, height, rank)
    stored = blocks
    if rank > size:
        basis = np.linalg.qr(blocks[:, :size].mT, mode="complete").Q.mT
        stored = np.concatenate([blocks, basis[:, size:]], axis=1)
    graph = Graph()
    graph.set(poses[:count], stored.reshape(count, -1))
    graph.fix(poses[0])
    transforms = edges.transforms[..., :size].reshape(len(edges.a), -1)
    noise = Noise.sigma((1 / edges.roots).repeat(rank, axis=1))
    graph.add(chordal(poses[edges.a], poses[edges.b], transforms, noise=noise))
    return _descend(Problem.of(graph), threads).reshape(count, -1, rank)[:, :height]
