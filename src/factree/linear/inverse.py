"""Selected inversion: the entries of H^-1 where the factor has entries (Takahashi et al., 1973).

It runs the factorisation backwards in the same storage. A front receives the inverse's block on
its separator in place of its update, and its panel becomes the inverse's columns.
"""

from typing import Any, NamedTuple

import numpy as np

from factree.linear import tiles
from factree.linear.cholesky import Cholesky
from factree.linear.front import TILE_SIZE, Front, panel_strip, row_start, strips, triangle_size
from factree.linear.plan import Fronts, Plan, front_of
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import LANE_BITS, LANES, require_memory
from factree.runtime.kernel import inline, kernel


class _Square(NamedTuple):
    """The inverse on one front, both triangles, in strips; then two regions of scratch."""

    work: Floats
    height: int  # in strips
    multipliers: int  # a row of LANES numbers for each row of the front
    block_inverse: int


@inline
def _tile(square: _Square, strip: int, block: int) -> int:
    return (strip * square.height + block) * TILE_SIZE


@inline
def _store_both_triangles(square: _Square, tile: Any, strip: int, block: int) -> None:
    tiles.store_tile(tiles.transpose(tile), square.work, _tile(square, block, strip))
    tiles.store_tile(tile, square.work, _tile(square, strip, block))


@inline
def _invert_diagonal_tile(storage: Floats, at: int, count: int, square: _Square) -> None:
    """The inverse of a factorised diagonal tile, by rows."""
    work = square.work
    inverse = square.block_inverse
    tiles.store_tile(tiles.zero_tile(), work, inverse)
    for row in range(count):
        reciprocal = storage[at + row * LANES + row]
        total = tiles.zero_vector()
        for k in range(row):
            scale = -reciprocal * storage[at + k * LANES + row]
            total = tiles.add_multiple(total, work, inverse + k * LANES, scale)
        tiles.store_vector(total, work, inverse + row * LANES)
        work[inverse + row * LANES + row] = reciprocal


@inline
def _invert_block(storage: Floats, front: Front, square: _Square, block: int) -> None:
    """With B = L[below, block] L[block, block]^-1 and the inverse S known below the block:
    S[below, block] = -S[below, below] B, and S[block, block] = (L L')^-1 - B' S[below, block]."""
    work = square.work
    first = (block + 1) * LANES
    count = min(LANES, front.pivot_count - block * LANES)
    end = strips(front.pivot_count) * LANES + front.row_count
    _invert_diagonal_tile(storage, panel_strip(front, block) + block * TILE_SIZE, count, square)
    for row in range(first, end):
        at = row_start(front, row, 0) + block * TILE_SIZE
        total = tiles.zero_vector()
        for k in range(count):
            total = tiles.add_multiple(
                total, work, square.block_inverse + k * LANES, storage[at + k * LANES]
            )
        tiles.store_vector(total, work, square.multipliers + row * LANES)
    for strip in range(square.height - 1, block - 1, -1):
        tile = tiles.zero_tile()
        for k in range(first * LANES, end * LANES, LANES):
            tile = tiles.subtract_outer(
                tile, work, _tile(square, strip, 0) + k, square.multipliers + k
            )
        if strip == block:
            for k in range(0, count * LANES, LANES):
                negated = tiles.add_multiple(
                    tiles.zero_vector(), work, square.block_inverse + k, -1.0
                )
                tiles.store_vector(negated, work, square.multipliers)
                tile = tiles.subtract_outer(
                    tile, work, square.block_inverse + k, square.multipliers
                )
        _store_both_triangles(square, tile, strip, block)
    # Rounding leaves the diagonal tile unsymmetric, which grows exponentially along a chain.
    at = _tile(square, block, block)
    for row in range(count):
        for column in range(row):
            work[at + row * LANES + column] = work[at + column * LANES + row]


@inline
def _hand_down(
    storage: Floats, square: _Square, child: Front, targets: Indices, start: int
) -> None:
    """Copy the child's block of the inverse, with whole diagonal tiles, to its update."""
    for strip in range(strips(child.row_count)):
        at = child.update + triangle_size(strip)
        for block in range(strip + 1):
            tiles.store_tile(tiles.zero_tile(), storage, at + block * TILE_SIZE)
        columns = min((strip + 1) * LANES, child.row_count)
        for row in range(strip * LANES, columns):
            target = targets[start + row]
            source = _tile(square, target >> LANE_BITS, 0) + (target & (LANES - 1))
            for column in range(columns):
                value = square.work[source + targets[start + column] * LANES]
                storage[at + column * LANES + (row & (LANES - 1))] = value


@kernel
def _invert(plan: Plan, storage: Floats, work: Floats) -> None:
    for current in range(len(plan.fronts) - 1, -1, -1):
        entry = plan.fronts[current]
        front = front_of(entry)
        pivot_strips = strips(front.pivot_count)
        height = pivot_strips + strips(front.row_count)
        end = height * height * TILE_SIZE
        square = _Square(work, height, end, end + height * TILE_SIZE)
        for strip in range(height - pivot_strips):
            for block in range(strip + 1):
                at = front.update + triangle_size(strip) + block * TILE_SIZE
                # Below a root there are only right-hand sides, whose rows of the inverse are zero.
                tile = tiles.zero_tile() if entry.parent == NONE else tiles.load_tile(storage, at)
                _store_both_triangles(square, tile, pivot_strips + strip, pivot_strips + block)
        for block in range(pivot_strips - 1, -1, -1):
            _invert_block(storage, front, square, block)
        for strip in range(height):
            for k in range(0, min(front.pivot_count, (strip + 1) * LANES) * LANES, LANES):
                column = tiles.load_vector(work, _tile(square, strip, 0) + k)
                tiles.store_vector(column, storage, panel_strip(front, strip) + k)
        child = entry.first_child
        while child != NONE:
            below = plan.fronts[child]
            _hand_down(storage, square, front_of(below), plan.row_targets, below.first_row)
            child = below.next_sibling


@kernel
def _read_blocks(
    fronts: Fronts, storage: Floats, homes: Indices, firsts: Indices, size: int, out: Floats
) -> None:
    for index in range(len(firsts)):
        if firsts[index] != NONE:
            front = front_of(fronts[homes[index]])
            first = firsts[index] - front.first_pivot
            block = index * size * size
            for i in range(size):
                for j in range(i + 1):
                    value = storage[row_start(front, first + i, 0) + (first + j) * LANES]
                    out[block + i * size + j] = out[block + j * size + i] = value


class SelectedInverse:
    """Takes over a factorisation's storage. Held unknowns have zero rows and columns."""

    def __init__(self, cholesky: Cholesky) -> None:
        layout = cholesky.symbolic.layout
        room = layout.tallest * (layout.tallest + LANES) + TILE_SIZE
        require_memory(cholesky.storage.nbytes + 8 * room, "Finding the covariances")
        work = np.empty(room)
        _invert(layout.plan, cholesky.storage, work)
        self._fronts = layout.plan.fronts
        self._storage = cholesky.storage
        self._first_pivots = np.ascontiguousarray(self._fronts["first_pivot"])

    def blocks(self, firsts: Indices, size: int) -> Floats:
        """The diagonal blocks of variables of one size, by first unknown. NONE gives zeros."""
        homes = (self._first_pivots.searchsorted(firsts, "right") - 1).astype(np.int32)
        blocks = np.zeros((len(firsts), size, size))
        _read_blocks(self._fronts, self._storage, homes, firsts, size, blocks)
        return blocks
