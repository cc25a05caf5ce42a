"""The rigid motions and scalings of each connected part of a graph that cost nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.charts import world_to_body
from factree.core.problem import Batch, Family, Problem
from factree.geometry.direction import Unit3
from factree.geometry.planar import SE2, SO2
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3, Sim3
from factree.runtime.arrays import NONE, Floats

# Planar types lie in z = 0, and ignore the motions that would leave that plane.
KINDS = {"translation": 3, "rotation": 6, "scale": 7}  # where each kind's motions end

_PLACES: dict[Any, int] = {SE2: 2, SE3: 3, Sim3: 3}
_TURNS: dict[Any, list[int]] = {SO2: [2], SE2: [2], SO3: [0, 1, 2], SE3: [0, 1, 2], Sim3: [0, 1, 2]}


def _place_size(family: Family) -> int:
    is_point = family.space.manifold is None and family.space.size <= 3
    return family.space.size if is_point else _PLACES.get(family.space.manifold, 0)


def _motions(family: Family, values: Floats, centres: Floats) -> Floats:
    """Shape (variables, dim, 7): the step that each motion about the centre gives each variable."""
    space = family.space
    rows = family.rows_in(values)
    size = _place_size(family)
    steps = np.zeros((len(rows), space.dim, 7))
    offsets = np.zeros((len(rows), 3))
    offsets[:, :size] = rows[:, :size] - centres[:, :size]
    steps[:, :size, :3] = np.eye(3)[:size]
    turned = np.cross(np.eye(3), offsets[:, np.newaxis]).mT
    steps[:, :size, 3:6], steps[:, :size, 6] = turned[:, :size] * (size > 1), offsets[:, :size]
    for row, axis in enumerate(_TURNS.get(space.manifold, []), size):
        steps[:, row, 3 + axis] = 1
    if space.manifold is Sim3:
        steps[:, 6, 6] = 1
    if space.manifold is Unit3:
        steps[..., 3:6] = Unit3(rows).basis().mT @ np.cross(np.eye(3), rows[:, np.newaxis]).mT
    if family.held is not None:
        steps[family.held] = 0
    return steps if family.shifts else world_to_body(space, rows) @ steps


def _moves_with_the_world(family: Family) -> bool:
    return _place_size(family) > 0 or family.space.manifold in (*_TURNS, Unit3)


def column_blocks(batch: Batch, jacobian: Floats) -> Iterator[tuple[Family, NDArray[Any], Floats]]:
    """Each variable slot's family, rows and columns of the Jacobian."""
    first = 0
    for family, rows in batch.variables:
        yield family, rows, jacobian[..., first : first + family.space.dim]
        first += family.space.dim


def _add_by_part(totals: Floats, parts: NDArray[Any], matrices: Floats) -> None:
    np.add.at(totals, parts, matrices.mT @ matrices)


def _free_combinations(cost: Floats, effort: Floats) -> Floats:
    """The combinations of motions that move something, and whose effects on each factor cancel."""
    scale = 1 / np.sqrt(np.maximum(effort.diagonal(), 1e-300))
    sizes, axes = np.linalg.eigh(effort * np.outer(scale, scale))
    basis = scale[:, np.newaxis] * axes[:, sizes > 1e-10] / np.sqrt(sizes[sizes > 1e-10])
    costs, combinations = np.linalg.eigh(basis.T @ cost @ basis)
    free: Floats = basis @ combinations[:, costs < 1e-14]
    return free


class FreeMotions:
    def __init__(
        self, problem: Problem, values: Floats, jacobians: Sequence[Floats], parts: NDArray[Any]
    ) -> None:
        """`parts` has the part of each variable that moves, and NONE for the others."""
        count = int(parts.max(initial=NONE)) + 2  # the last gathers what does not move
        centres = np.zeros((count, 3))
        for family in problem.families.values():  # any one of its places will do
            size = _place_size(family)
            centres[parts[family.variables], :size] = family.rows_in(values)[:, :size]
        self.steps = {}
        for family in problem.families.values():
            own = parts[family.variables]
            with np.errstate(all="ignore"):  # a variable that does not move may have no value
                steps = _motions(family, values, centres[own])
            self.steps[family] = np.where((own != NONE)[:, np.newaxis, np.newaxis], steps, 0.0)
        for family in problem.families.values():
            if not _moves_with_the_world(family):
                self._follow(family, problem, jacobians, parts[family.variables] != NONE)
        self._cost, self._effort = np.zeros((2, count, 7, 7))
        for batch, jacobian in zip(problem.batches, jacobians, strict=True):
            homes = parts[batch.members()].max(axis=0)
            total = np.zeros((*jacobian.shape[:2], 7))
            for family, rows, block in column_blocks(batch, jacobian):
                effect = block @ self.steps[family][rows]
                _add_by_part(self._effort, homes, effect)
                total += effect
            _add_by_part(self._cost, homes, total)

    def _follow(
        self, follower: Family, problem: Problem, jacobians: Sequence[Floats], moves: NDArray[Any]
    ) -> None:
        """Give variables of unknown meaning, such as BAL's cameras, the steps that best undo what
        the others' motion does to their factors."""
        pull = np.zeros_like(self.steps[follower])
        gram = np.zeros((*pull.shape[:2], pull.shape[1]))
        for batch, jacobian in zip(problem.batches, jacobians, strict=True):
            blocks = list(column_blocks(batch, jacobian))
            for family, rows, block in blocks:
                if family is follower:
                    effect = sum(slopes @ self.steps[other][at] for other, at, slopes in blocks)
                    np.add.at(pull, rows, block.mT @ effect)
                    _add_by_part(gram, rows, block)
        sizes = np.sqrt(gram.diagonal(axis1=1, axis2=2))
        is_free = (sizes > 0) & moves[:, np.newaxis]
        if follower.held is not None:
            is_free &= ~follower.held
        scale = np.divide(1, sizes, out=np.zeros_like(sizes), where=is_free)[..., np.newaxis]
        inverse = np.linalg.pinv(scale * gram * scale.mT, hermitian=True)
        self.steps[follower] = -scale * (inverse @ (scale * pull))

    def of(self, part: int) -> tuple[dict[str, int], Floats]:
        """How many free motions of each kind a part has, and all of them as columns."""
        counts = {}
        found = 0
        for kind, end in KINDS.items():
            free = _free_combinations(self._cost[part, :end, :end], self._effort[part, :end, :end])
            counts[kind], found = free.shape[1] - found, free.shape[1]
        return {kind: count for kind, count in counts.items() if count > 0}, free
