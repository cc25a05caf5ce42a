"""The part of the gauge that each connected piece's priors and fixed variables leave free."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.charts import world_to_body
from factree.core.problem import Family, Problem
from factree.initialize.gauge import Gauge
from factree.initialize.similarity import (
    GENERATOR_COUNT,
    ROTATION,
    TRANSLATION,
    Layout,
    Role,
)
from factree.marginals.rank import ZERO_EIGENVALUE, column_blocks
from factree.runtime.arrays import NONE, Floats

KINDS = {"translation": TRANSLATION.stop, "rotation": ROTATION.stop, "scale": GENERATOR_COUNT}
"""For each kind of motion, the count of generators that it and the kinds before it take."""

_ON_A_LINE = Layout(1, has_position=True)  # scalars that are measured only against each other


def _layouts(problem: Problem, values: Floats) -> Iterator[tuple[Family, Layout, Role]]:
    """The families whose steps under a similarity are known."""
    gauge = Gauge(problem, values)
    for family in problem.families.values():
        if (role := gauge.role(family)) is not Role.INVARIANT:
            if not gauge.layouts[family].is_bal:
                yield family, gauge.layouts[family], role
        elif family.space.manifold is None and family.space.size == 1:
            yield family, _ON_A_LINE, Role.POSITION


def _add_by_piece(totals: Floats, pieces: NDArray[Any], matrices: Floats) -> None:
    np.add.at(totals, pieces, matrices.swapaxes(-1, -2) @ matrices)


def _free_combinations(cost: Floats, separate_cost: Floats) -> Floats:
    """The combinations of generators that move something, yet change no residual.

    Both are quadratic forms. `separate_cost` is what `cost` would be if the effects of a factor's
    variables did not cancel, which makes it the scale for rounding errors.
    """
    scale = 1 / np.sqrt(np.maximum(separate_cost.diagonal(), 1e-300))
    sizes, axes = np.linalg.eigh(separate_cost * np.outer(scale, scale))
    basis = scale[:, np.newaxis] * axes[:, sizes > 1e-10] / np.sqrt(sizes[sizes > 1e-10])
    costs, combinations = np.linalg.eigh(basis.T @ cost @ basis)
    free: Floats = basis @ combinations[:, costs < ZERO_EIGENVALUE]
    return free


class FreeMotions:
    def __init__(
        self, problem: Problem, values: Floats, jacobians: Sequence[Floats], pieces: NDArray[Any]
    ) -> None:
        """`pieces` has the piece of each variable that moves, and NONE for the others."""
        count = int(pieces.max(initial=NONE)) + 2  # the last gathers what does not move
        known = list(_layouts(problem, values))
        centres = np.zeros((count, 3))
        for family, layout, role in known:
            if role is Role.POSITION:  # any one position in a piece will do
                positions = layout.positions(family.rows_in(values))[:, : layout.dimensions]
                centres[pieces[family.variables], : layout.dimensions] = positions
        self.steps = {
            family: np.zeros((family.count, family.space.dim, GENERATOR_COUNT))
            for family in problem.families.values()
        }
        """The step that each generator gives each variable."""
        for family, layout, role in known:
            own = pieces[family.variables]
            rows = family.rows_in(values)[own != NONE]
            steps = layout.generators(rows, role, centres[own[own != NONE]])
            if family.held is not None:
                steps[family.held[own != NONE]] = 0
            if not family.in_world_axes:
                steps = world_to_body(family.space, rows) @ steps
            self.steps[family][own != NONE] = steps
        for family in problem.families.values():
            if all(family is not other for other, _, _ in known):
                self._follow(family, problem, jacobians, pieces[family.variables] != NONE)
        self._cost, self._separate_cost = np.zeros((2, count, GENERATOR_COUNT, GENERATOR_COUNT))
        for batch, jacobian in zip(problem.batches, jacobians, strict=True):
            owners = pieces[batch.members()].max(axis=0)
            total = np.zeros((*jacobian.shape[:2], GENERATOR_COUNT))
            for family, rows, block in column_blocks(batch, jacobian):
                effect = block @ self.steps[family][rows]
                _add_by_piece(self._separate_cost, owners, effect)
                total += effect
            _add_by_piece(self._cost, owners, total)

    def _follow(
        self, follower: Family, problem: Problem, jacobians: Sequence[Floats], moves: NDArray[Any]
    ) -> None:
        """Give a family with no known steps, such as a user's own type, those that best cancel
        the effect of the other families' steps on its factors."""
        gradient = np.zeros_like(self.steps[follower])
        gram = np.zeros((*gradient.shape[:2], gradient.shape[1]))
        for batch, jacobian in zip(problem.batches, jacobians, strict=True):
            blocks = list(column_blocks(batch, jacobian))
            for family, rows, block in blocks:
                if family is follower:
                    effect = sum(slopes @ self.steps[other][at] for other, at, slopes in blocks)
                    np.add.at(gradient, rows, block.swapaxes(-1, -2) @ effect)
                    _add_by_piece(gram, rows, block)
        sizes = np.sqrt(gram.diagonal(axis1=1, axis2=2))
        is_free = (sizes > 0) & moves[:, np.newaxis]
        if follower.held is not None:
            is_free &= ~follower.held
        scale = np.divide(1, sizes, out=np.zeros_like(sizes), where=is_free)[..., np.newaxis]
        inverse = np.linalg.pinv(scale * gram * scale.swapaxes(-1, -2), hermitian=True)
        self.steps[follower] = -scale * (inverse @ (scale * gradient))

    def of(self, piece: int) -> tuple[dict[str, int], Floats]:
        """How many free motions of each kind a piece has, and all of them as columns."""
        counts = {}
        found = 0
        for kind, end in KINDS.items():
            free = _free_combinations(
                self._cost[piece, :end, :end], self._separate_cost[piece, :end, :end]
            )
            counts[kind] = free.shape[1] - found
            found = free.shape[1]
        return {kind: count for kind, count in counts.items() if count > 0}, free
