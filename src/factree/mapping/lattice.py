"""The nodes of a deformation graph, which lie at the corners of the cubes that hold points.

A point follows the eight corners of its cube with trilinear weights, so the motion is continuous.
Drift may lay two passes over one place, and they must move apart again. So a corner has a node for
each run of consecutive time bins in which its points were seen.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.errors import LimitError
from factree.runtime.arrays import Floats, Indices
from factree.runtime.kernel import inline, kernel

MOST_CUBES = 100_000

_CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))
_EDGES = np.argwhere(np.triu(abs(_CORNERS[:, np.newaxis] - _CORNERS).sum(axis=2) == 1))
_POINTS_AT_ONCE = 1 << 15  # so that temporary arrays stay in the cache


class Lattice(NamedTuple):
    """Its coordinates count in spacings from the origin. A cell is a cube in one time bin."""

    origin: Floats
    spacing: float
    point_cells: NDArray[np.intp]
    cell_positions: Floats  # of the lowest corner
    cell_nodes: NDArray[np.intp]  # for each of the corners
    node_positions: Floats

    def coordinates(self, points: Floats) -> Floats:
        return (points - self.origin) / self.spacing

    def edges(self) -> NDArray[np.intp]:
        """The pairs of neighbouring nodes, with shape (2, edges)."""
        count = len(self.node_positions)
        first, second = np.moveaxis(self.cell_nodes[:, _EDGES], -1, 0)
        return np.stack(np.divmod(np.unique(first * count + second), count))

    def weights(self, points: Floats, rows: NDArray[np.intp]) -> Floats:
        """Of the corners, for some of the points."""
        fractions = self.coordinates(points[rows]) - self.cell_positions[self.point_cells[rows]]
        weights: Floats = (1 - abs(fractions[:, np.newaxis] - _CORNERS)).prod(axis=2)
        return weights

    def covering_rows(self) -> NDArray[np.intp]:
        """For each node, one point that follows it."""
        cell_rows = np.empty(len(self.cell_nodes), np.intp)
        cell_rows[self.point_cells] = np.arange(len(self.point_cells))
        rows = np.empty(len(self.node_positions), np.intp)
        rows[self.cell_nodes] = cell_rows[:, np.newaxis]
        return rows


def lattice_of(points: Floats, spacing: float, bins: Indices) -> Lattice:
    """`bins` has each point's time bin."""
    origin = np.array([column.min() for column in points.T])
    extent = np.array([column.max() for column in points.T]) - origin
    # One more bin stays empty, so that the keys of different corners are never consecutive.
    sizes = [*(extent / spacing + 2).tolist(), int(bins.max()) + 2]
    if not math.prod(sizes) < 2**62:
        raise LimitError(
            f"The points span {extent.max():.3g}, too much for a spacing of {spacing:.3g}. Leave "
            "out stray points, or give a larger spacing."
        )
    shape = tuple(map(int, sizes))
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(3)])
    keys = bins.astype(np.int64)
    for first in range(0, len(points), _POINTS_AT_ONCE):
        rows = slice(first, first + _POINTS_AT_ONCE)
        keys[rows] += ((points[rows] - origin) / spacing).astype(np.int64) @ strides
    cells = np.unique(keys)
    if (count := len(np.unique(cells // shape[-1]))) > MOST_CUBES:
        raise LimitError(
            f"At a spacing of {spacing:.3g} the points fill {count:,} cubes, and the limit is "
            f"{MOST_CUBES:,}. Give a larger spacing."
        )
    corners, places = np.unique(cells[:, np.newaxis] + _CORNERS @ strides, return_inverse=True)
    starts_node = np.r_[True, np.diff(corners) > 1]

    def positions(some: NDArray[np.int64]) -> Floats:
        return np.column_stack(np.unravel_index(some, shape)[:3]).astype(np.float64)

    return Lattice(
        origin=origin,
        spacing=spacing,
        point_cells=cells.searchsorted(keys),
        cell_positions=positions(cells),
        cell_nodes=(starts_node.cumsum() - 1)[places].reshape(-1, len(_CORNERS)),
        node_positions=positions(corners[starts_node]),
    )


@inline
def _share(fraction: float, is_upper: int) -> float:
    return fraction if is_upper else 1 - fraction


@inline
def _turn(matrix: Floats, x: float, y: float, z: float) -> tuple[float, float, float]:
    return (
        matrix[0] * x + matrix[1] * y + matrix[2] * z,
        matrix[4] * x + matrix[5] * y + matrix[6] * z,
        matrix[8] * x + matrix[9] * y + matrix[10] * z,
    )


@kernel
def _blend(
    lattice: Lattice, matrices: Floats, points: Floats, normals: Floats, mean: Floats
) -> None:
    for row in range(len(lattice.point_cells)):
        cell = lattice.point_cells[row]
        x = points[3 * row] - lattice.origin[0]
        y = points[3 * row + 1] - lattice.origin[1]
        z = points[3 * row + 2] - lattice.origin[2]
        u = x / lattice.spacing - lattice.cell_positions[3 * cell]
        v = y / lattice.spacing - lattice.cell_positions[3 * cell + 1]
        w = z / lattice.spacing - lattice.cell_positions[3 * cell + 2]
        for entry in range(12):
            mean[entry] = 0.0
        for corner in range(8):
            weight = _share(u, corner & 4) * _share(v, corner & 2) * _share(w, corner & 1)
            node = lattice.cell_nodes[8 * cell + corner]
            for entry in range(12):
                mean[entry] += weight * matrices[12 * node + entry]
        turned = _turn(mean, x, y, z)
        for axis in range(3):
            points[3 * row + axis] = turned[axis] + mean[4 * axis + 3]
        if len(normals):
            x, y, z = normals[3 * row], normals[3 * row + 1], normals[3 * row + 2]
            turned = _turn(mean, x, y, z)
            square = turned[0] ** 2 + turned[1] ** 2 + turned[2] ** 2
            if square > 0:  # a mean of rotations shortens what it turns
                scale = math.sqrt((x * x + y * y + z * z) / square)
                for axis in range(3):
                    normals[3 * row + axis] = scale * turned[axis]


def blend(lattice: Lattice, matrices: Floats, points: Floats, normals: Floats) -> None:
    """Move the points, and any normals, in place by the weighted mean of their nodes' motions.

    A node's motion is a 3 x 4 matrix, which acts on a point's offset from the lattice's origin.
    """
    _blend(lattice, np.ascontiguousarray(matrices), points, normals, np.empty(12))
