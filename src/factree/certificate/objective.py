"""The chordal objective of a pose graph: its edges and their two weights.

It is the sum of kappa |R_b - R_a R|^2 + tau |t_b - t_a - R_a t|^2 over the edges. A pose is the
block X = [R t]', and an edge's residual is linear in the two blocks: sqrt(W) (X_b - T' X_a), for
the measurement's homogeneous matrix T. Rotations alone have neither t nor tau.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.autodiff.scalars import sqrt
from factree.core.between_factors import BetweenFactors, between_factors_of
from factree.core.problem import Problem
from factree.core.residual import whiten
from factree.errors import InvalidValueError, NoiseError, VariableTypeError
from factree.factors.g2o import edge_se3
from factree.geometry.matrices import cross, dot
from factree.geometry.poses import RIGID_GROUPS, translation_size
from factree.geometry.spaces import Space
from factree.initialize.chordal import dimension, slope_at_identity
from factree.runtime.arrays import Floats, Indices


class Edges(NamedTuple):
    a: Indices
    b: Indices
    transforms: Floats  # T' of each
    roots: Floats  # the diagonal of sqrt(W)
    space: Space

    @property
    def dimension(self) -> int:
        return dimension(self.space)

    def take(self, rows: Any) -> "Edges":
        transforms = self.transforms.take(rows, axis=0)
        return Edges(self.a[rows], self.b[rows], transforms, self.roots[rows], self.space)

    def residuals(self, blocks: Floats) -> Floats:
        return self.roots[..., np.newaxis] * (blocks[self.b] - self.transforms @ blocks[self.a])

    def objective(self, blocks: Floats) -> float:
        residuals = self.residuals(blocks)
        return float(np.vdot(residuals, residuals))


def residual_column(
    a: Sequence[Any], b: Sequence[Any], transform: Sequence[Any], roots: Sequence[Any], size: int
) -> list[Any]:
    """`Edges.residuals` on traced scalars, for one column of the blocks. `size` is R's."""
    height = len(roots)
    moves = [*b[:size], *(b[row] - a[row] for row in range(size, height))]
    return [
        root * (move - dot(transform[row * height : row * height + size], a[:size]))
        for row, (root, move) in enumerate(zip(roots, moves, strict=True))
    ]


def _isotropic_weight(columns: Sequence[Sequence[Any]]) -> Any:
    """The size over the trace of the inverse, of the information J' J with these columns of J."""
    rows = [[dot(left, right) for right in columns] for left in columns]
    if len(rows) == 1:
        return rows[0][0]
    if len(rows) == 2:
        return 2 * (rows[0][0] * rows[1][1] - rows[0][1] ** 2) / (rows[0][0] + rows[1][1])
    cofactors = [cross(rows[k - 2], rows[k - 1]) for k in range(3)]
    return 3 * dot(rows[0], cofactors[0]) / sum(cofactors[k][k] for k in range(3))


@functools.cache
def _roots_kernel(space: Space, size: int, diagonal_noise: bool) -> Compiled:
    """Ports: the noise of a residual of this size, and its slope."""
    tape = Tape()
    slope = tape.inputs(1, size * space.dim)
    by_rows = [slope[first : first + space.dim] for first in range(0, len(slope), space.dim)]
    columns = list(zip(*whiten(tape, 0, diagonal_noise, by_rows, 1.0), strict=True))
    split = translation_size(space.manifold)
    weights = [_isotropic_weight(columns[split:]) / (dimension(space) - 1)] * dimension(space)
    if split:
        weights.append(_isotropic_weight(columns[:split]))
    return compile_program(Program(2, [list(map(sqrt, weights))]))


def _roots(link: BetweenFactors, height: int) -> Floats:
    batch = link.batch
    residual = batch.form.residual
    slope = residual.derived(slope_at_identity)
    if residual.kind is edge_se3:  # the published optima take its half angles for radians
        slope = np.eye(residual.size).reshape(1, -1)
    roots = np.empty((batch.count, height))
    code = _roots_kernel(link.space, residual.size, batch.form.diagonal_noise)
    Launch().add(code, [Port(batch.columns.noise), Port(slope), Port(roots)], batch.count).run()
    if not (is_positive := roots > 0).all():
        raise NoiseError(
            f"{batch.describe(int(is_positive.all(axis=1).argmin()))} says nothing about some "
            "direction, so the chordal objective has no weight for it."
        )
    return roots


def edges_of(problem: Problem) -> Edges:
    """In the problem's numbering of variables. Factors on one variable are left out."""
    links = [link for link in between_factors_of(problem) if link.space.manifold in RIGID_GROUPS]
    linked = {link.batch_index for link in links}
    for index, batch in enumerate(problem.batches):
        is_unary = len(batch.variables) == 1
        if not (
            index in linked or (is_unary and batch.variables[0][0].space.manifold in RIGID_GROUPS)
        ):
            raise VariableTypeError(
                "A certificate is for relative poses or rotations (SE2, SE3, SO2 or SO3), and "
                f"{batch.describe(0)} is neither."
            )
        if len(batch.families) > 3 and not is_unary:
            raise VariableTypeError(
                f"{batch.describe(0)} has data besides its measurement, so its weights in the "
                "chordal objective are unknown. State it with ft.between."
            )
        if batch.form.loss and not is_unary:
            raise InvalidValueError(
                f"The chordal objective has no robust loss, and {batch.describe(0)} has one. "
                "Certify the graph without losses, after robust=True has rejected false factors."
            )
    if len(spaces := {link.space for link in links}) != 1:
        found = " and ".join(sorted(map(str, spaces))) or "none"
        raise VariableTypeError(
            f"A certificate needs edges of one type, and this graph has {found}."
        )
    (space,) = spaces
    transforms = []
    for link in links:
        matrices = (
            space.from_rows(link.batch.columns.arguments[link.slot]).to_matrix().swapaxes(-1, -2)
        )
        transforms.append(np.broadcast_to(matrices, (link.batch.count, *matrices.shape[1:])))
    return Edges(
        a=np.concatenate([link.a for link in links]),
        b=np.concatenate([link.b for link in links]),
        transforms=np.ascontiguousarray(np.concatenate(transforms)),
        roots=np.concatenate([_roots(link, transforms[0].shape[1]) for link in links]),
        space=space,
    )
