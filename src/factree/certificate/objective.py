"""The chordal objective of a pose graph: its edges and their two weights.

It is the sum of kappa |R_b - R_a R|^2 + tau |t_b - t_a - R_a t|^2 over the edges. A pose is the
block X = [R t]', and an edge's residual is linear in the two blocks: sqrt(W) (X_b - T' X_a), for
the measurement's homogeneous matrix T. Rotations alone have neither t nor tau.
"""

from typing import Any, NamedTuple

import numpy as np

from factree.core.between_factors import BetweenFactors, between_factors_of
from factree.core.problem import Problem
from factree.errors import InvalidValueError, NoiseError, VariableTypeError
from factree.factors.g2o import edge_se3
from factree.geometry.spaces import Space
from factree.initialize.chordal import TRANSLATION_SIZES, dimension, slope_at_identity
from factree.runtime.arrays import Floats, Indices


class Edges(NamedTuple):
    a: Indices
    b: Indices
    transforms: Floats  # T' of each
    roots: Floats  # the diagonal of sqrt(W)
    dimension: int

    def take(self, rows: Any) -> "Edges":
        return Edges(
            self.a[rows], self.b[rows], self.transforms[rows], self.roots[rows], self.dimension
        )

    def residuals(self, blocks: Floats) -> Floats:
        return self.roots[..., np.newaxis] * (blocks[self.b] - self.transforms @ blocks[self.a])

    def objective(self, blocks: Floats) -> float:
        residuals = self.residuals(blocks)
        return float(np.vdot(residuals, residuals))


def _isotropic_weights(link: BetweenFactors, information: Floats) -> Floats:
    """The size over the trace of the inverse, for each block of information."""
    size = information.shape[-1]
    is_singular = ~(np.linalg.det(information) > 0)
    if is_singular.any():
        raise NoiseError(
            f"{link.batch.describe(int(is_singular.argmax()))} says nothing about some direction, "
            "so the chordal objective has no weight for it."
        )
    weights: Floats = size / np.trace(np.linalg.inv(information), axis1=1, axis2=2)
    return weights


def _roots(link: BetweenFactors) -> Floats:
    residual = link.batch.form.residual
    size = dimension(link.space)
    split = TRANSLATION_SIZES[link.space.manifold]
    slope = residual.derived(slope_at_identity).reshape(residual.size, -1)
    if residual.kind is edge_se3:  # the published optima take its half angles for radians
        slope = np.eye(residual.size)
    information = slope.T @ link.batch.information() @ slope
    kappa = _isotropic_weights(link, information[:, split:, split:]) / (size - 1)
    weights = [kappa] * size
    if split:
        weights.append(_isotropic_weights(link, information[:, :split, :split]))
    return np.broadcast_to(np.sqrt(np.column_stack(weights)), (link.batch.count, len(weights)))


def edges_of(problem: Problem) -> tuple[Space, Edges]:
    """In the problem's numbering of variables. Factors on one variable are left out."""
    links = [
        link for link in between_factors_of(problem) if link.space.manifold in TRANSLATION_SIZES
    ]
    linked = {link.batch_index for link in links}
    for index, batch in enumerate(problem.batches):
        is_unary = len(batch.variables) == 1
        if not (
            index in linked
            or (is_unary and batch.variables[0][0].space.manifold in TRANSLATION_SIZES)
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
        matrices = space.from_rows(link.batch.columns.arguments[link.slot]).to_matrix().mT
        transforms.append(np.broadcast_to(matrices, (link.batch.count, *matrices.shape[1:])))
    return space, Edges(
        a=np.concatenate([link.a for link in links]),
        b=np.concatenate([link.b for link in links]),
        transforms=np.concatenate(transforms),
        roots=np.concatenate(list(map(_roots, links))),
        dimension=dimension(space),
    )
