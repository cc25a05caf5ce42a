"""Eliminates one clique with the batch solver's frontal kernels, and measures its precision.

Its numbers depend only on its lists, its children's numbers and the linearisation point, so a
saved tree can be computed again bit for bit.
"""

import math
from typing import Any

import numpy as np

from factree.incremental import arena, layout
from factree.incremental.layout import (
    OK,
    Tree,
    Work,
    children,
    diagonal_at,
    factors_at,
    front_at,
    frontals,
    members,
    probe_at,
    separator,
)
from factree.linear import front as dense
from factree.linear import qr
from factree.linear.cholesky import eliminate_in_step
from factree.linear.front import STRIPS_AT_ONCE, Front, Pivoting, strips
from factree.linear.merging import front_work
from factree.linear.records import Destination, add_record, record_entry, square_jacobian
from factree.runtime import thread_pool
from factree.runtime.arrays import Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, subroutine
from factree.runtime.memory import doubles_at, indices_at, stack_words
from factree.runtime.spans import tail, window

# A pivot's growth is v' diag(H) v over the pivot, for the motion v that it alone resists. Cholesky
# loses that many times the machine's precision, and QR its square root. Past the first limit
# Cholesky has three digits left. Past the second, the pivot may be only the Jacobians' rounding.
MOST_GROWTH = 1e12, 1e16
LEAST_CHOLESKY_PIVOT = 1e-14  # of its diagonal entry

_LEAST_PIECE = 20_000  # cycles
_PIECES_PER_THREAD = 2
_MOST_SHARED_RECORD = 2048  # numbers, on a helper's stack
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio


@inline
def is_imprecise(clique: Any) -> bool:
    return bool(not clique.growth <= MOST_GROWTH[np.int64(clique.is_root_form)])


@inline
def count_in_totals(tree: Tree, clique: Any, sign: int) -> None:
    """Add a clique to the tree's totals, or take it out."""
    state = tree.state[0]
    state.fill += sign * clique.pivot_count * (clique.pivot_count // 2 + clique.row_count)
    state.held_pivots += sign * clique.held_count
    state.imprecise_cliques += sign * is_imprecise(clique)


@subroutine
def make_room(tree: Tree, work: Work, clique: Any) -> bool:
    """Allocate a clique's numbers, and set `row` for its variables. False if there is no room."""
    state = tree.state[0]
    clique.pivot_count = clique.row_count = clique.origin_size = 0
    for k in range(clique.frontal_count):
        variable = tree.variables[frontals(tree, clique)[k]]
        variable.row = clique.pivot_count
        clique.pivot_count += variable.dim
    padded = strips(clique.pivot_count) * LANES
    given = separator(tree, clique)
    for k in range(len(given)):
        variable = tree.variables[given[k]]
        variable.row = padded + clique.row_count
        clique.row_count += variable.dim
        clique.origin_size += variable.size + 1
    clique.row_count += 1  # the right-hand side
    height = padded + strips(clique.row_count) * LANES
    needed = (height + LANES) * (height + 4 if state.is_root_form else 4)
    if needed > len(work.front) or height + LANES >= len(work.counting):
        state.status = layout.NEEDS_WORK
        state.needed = height
        return False
    clique.rows = arena.allocate(tree, clique.row_count, False)
    clique.numbers = arena.allocate(tree, layout.real_size(clique), True)
    if state.status != OK:
        return False
    at = clique.rows
    for k in range(len(given)):
        variable = tree.variables[given[k]]
        for component in range(variable.dim):
            tree.ints[at + component] = layout.step_at(variable) + component
        at += variable.dim
    for pad in range(at, clique.rows + strips(clique.row_count) * LANES):
        tree.ints[pad] = layout.ONE if pad == at else layout.ZERO
    return True


@inline
def _list_child_rows(tree: Tree, clique: Any, child: Any, targets: Indices) -> bool:
    """List the rows of the front that a child's go to, and return whether they ascend."""
    given = separator(tree, child)
    at = 0
    ascends = True
    for k in range(len(given)):
        variable = tree.variables[given[k]]
        ascends &= at == 0 or targets[at - 1] < variable.row
        for component in range(variable.dim):
            targets[at + component] = variable.row + component
        at += variable.dim
    targets[at] = strips(clique.pivot_count) * LANES + clique.row_count - 1
    return ascends


@inline
def _add_child_diagonal(tree: Tree, clique: Any, child: Any, targets: Indices) -> None:
    """And its probe and its count of redundant measurements."""
    diagonal = diagonal_at(clique)
    probe = probe_at(clique)
    child_diagonal = diagonal_at(child) + child.pivot_count
    child_probe = probe_at(child) + child.pivot_count
    for row in range(child.row_count - 1):
        target = dense.unpadded(clique.pivot_count, targets[row])
        tree.reals[diagonal + target] += tree.reals[child_diagonal + row]
        tree.reals[probe + target] += tree.reals[child_probe + row]
    clique.redundancy += child.redundancy


@inline
def _list_factor_rows(tree: Tree, factor: Any, targets: Indices) -> None:
    """List the rows of the front that a factor's variables start at."""
    own = members(tree, factor)
    for slot in range(len(own)):
        targets[slot] = tree.variables[own[slot]].row


@inline
def _add_factor_diagonal(tree: Tree, clique: Any, factor: Any, width: int) -> None:
    own = members(tree, factor)
    jacobian = layout.jacobian_in(tree, tree.groups, factor)
    column = 0
    for slot in range(len(own)):
        variable = tree.variables[own[slot]]
        at = diagonal_at(clique) + dense.unpadded(clique.pivot_count, variable.row)
        for component in range(variable.dim):
            square = 0.0
            for line in range(layout.height_of(tree, factor)):
                square += jacobian[line * width + column + component] ** 2
            tree.reals[at + component] += square
        column += variable.dim
    clique.redundancy += layout.height_of(tree, factor)


@inline
def _fill_pivoting(tree: Tree, clique: Any, pivoting: Pivoting, least_pivot: float) -> None:
    for k in range(clique.frontal_count):
        variable = tree.variables[frontals(tree, clique)[k]]
        for component in range(variable.dim):
            row = variable.row + component
            is_held = tree.numbers[layout.holds_at(variable) + component] != 0
            pivoting.shifts[row] = math.inf if is_held else 0.0
            pivoting.floors[row] = tree.reals[diagonal_at(clique) + row] * least_pivot


@inline
def _first_strip(height: int, piece: int, pieces: int) -> int:
    """Pieces of about equal area, in whole groups of strips. The first is never empty."""
    groups = math.ceil(height * math.sqrt(piece / pieces) / STRIPS_AT_ONCE - 0.4)
    return height if piece == pieces else min(groups * STRIPS_AT_ONCE, height)


@subroutine
def _by_cholesky(
    tree: Tree, work: Work, index: int, piece: int, pieces: int, targets: Indices, square: Floats
) -> None:
    """Assemble and eliminate one of a front's pieces. The last two arguments are scratch."""
    clique = tree.cliques[index]
    front = front_at(clique)
    height = strips(front.pivot_count) + strips(front.row_count)
    first = _first_strip(height, piece, pieces)
    end = _first_strip(height, piece + 1, pieces)
    destination = Destination(tree.reals, front, first, end)
    dense.clear(tree.reals, front, first, end)
    for k in range(clique.child_count):
        child = tree.cliques[children(tree, clique)[k]]
        if _list_child_rows(tree, clique, child, targets):
            dense.add_update(tree.reals, front, first, end, front_at(child), targets, 0)
        else:
            dense.add_shuffled_update(tree.reals, front, first, end, front_at(child), targets)
        if piece == 0:
            _add_child_diagonal(tree, clique, child, targets)
    for k in range(clique.factor_count):
        factor = tree.factors[factors_at(tree, clique)[k]]
        run = tree.shapes.runs[factor.group]
        width = layout.width_of(tree, factor)
        record = window(square, 0, record_entry(width, 0))
        square_jacobian(layout.jacobian_in(tree, tree.groups, factor), width, record)
        _list_factor_rows(tree, factor, targets)
        add_record(destination, record, 0, tree.shapes, run, targets, 0)
        if piece == 0:
            _add_factor_diagonal(tree, clique, factor, width)
    pivoting = Pivoting(work.front, tail(work.front, clique.pivot_count))
    if piece == 0:
        _fill_pivoting(tree, clique, pivoting, LEAST_CHOLESKY_PIVOT)
    if pieces == 1:
        dense.eliminate(tree.reals, front, pivoting, 0, end, (0, end))
    else:
        eliminate_in_step(destination, pivoting, work.task_queue, thread_pool.BATCH_PROGRESS)


@subroutine
def take_pieces(tree: Tree, work: Work) -> None:
    """A helper thread's part: take pieces of large fronts for as long as updates come."""
    targets = indices_at(stack_words(len(work.targets)), len(work.targets))
    square = doubles_at(stack_words(_MOST_SHARED_RECORD), _MOST_SHARED_RECORD)
    piece = thread_pool.wait_for_task(work.task_queue)
    while piece != thread_pool.NO_TASK:
        index = work.task_queue[thread_pool.BATCH_ARGUMENT]
        _by_cholesky(
            tree, work, index, piece, work.task_queue[thread_pool.BATCH_SIZE], targets, square
        )
        thread_pool.complete(work.task_queue)
        piece = thread_pool.wait_for_task(work.task_queue)


@inline
def _share_cholesky(tree: Tree, work: Work, index: int) -> None:
    """Each entry is computed by the same operations, however the front is cut."""
    clique = tree.cliques[index]
    cycles = front_work(clique.pivot_count, clique.row_count)
    height = strips(clique.pivot_count) + strips(clique.row_count)
    pieces = 1
    if cycles >= 2 * _LEAST_PIECE and len(work.square) <= _MOST_SHARED_RECORD:
        work.task_queue[thread_pool.RECENT_LOAD] += cycles
        helpers = work.task_queue[thread_pool.WORKER_COUNT]
        most = _PIECES_PER_THREAD * (helpers + 1) if helpers else 1
        pieces = max(1, min(most, cycles // _LEAST_PIECE, height // (2 * STRIPS_AT_ONCE)))
    if pieces == 1:
        _by_cholesky(tree, work, index, 0, 1, work.targets, work.square)
        return
    thread_pool.submit(work.task_queue, index, pieces)
    piece = thread_pool.claim(work.task_queue)
    while piece != thread_pool.NO_TASK:
        _by_cholesky(tree, work, index, piece, pieces, work.targets, work.square)
        thread_pool.complete(work.task_queue)
        piece = thread_pool.claim(work.task_queue)
    thread_pool.wait_for_batch(work.task_queue)


@subroutine
def _by_qr(tree: Tree, work: Work, clique: Any) -> None:
    front = front_at(clique)
    accumulator = qr.empty_accumulator(
        tail(work.front, 2 * front.pivot_count), front, work.qr_state
    )
    for k in range(clique.child_count):
        child = tree.cliques[children(tree, clique)[k]]
        ascends = _list_child_rows(tree, clique, child, work.targets)
        qr.add_child(accumulator, tree.reals, front_at(child), work.targets, 0, ascends)
        _add_child_diagonal(tree, clique, child, work.targets)
    for k in range(clique.factor_count):
        factor = tree.factors[factors_at(tree, clique)[k]]
        jacobian = layout.jacobian_in(tree, tree.groups, factor)
        _list_factor_rows(tree, factor, work.targets)
        qr.add_rows(
            accumulator, jacobian, 0, tree.shapes, tree.shapes.runs[factor.group], work.targets, 0
        )
        _add_factor_diagonal(tree, clique, factor, layout.width_of(tree, factor))
    pivoting = Pivoting(work.front, tail(work.front, clique.pivot_count))
    _fill_pivoting(tree, clique, pivoting, tree.state[0].least_pivot)
    qr.finish(accumulator, pivoting, tree.reals, front)


@inline
def inverse_pivot(tree: Tree, front: Front, row: int) -> float:
    """1 / R[row, row], or 0 if that unknown is held."""
    inverse: float = tree.reals[dense.row_start(front, row, 0) + row * LANES]
    return inverse


@inline
def _noise(seed: Any) -> float:
    """Uniform, with a variance of one."""
    bits = (seed ^ (seed >> np.uint64(29))) * _SCRAMBLE
    bits = (bits ^ (bits >> np.uint64(32))) * _SCRAMBLE
    return float(np.int64(bits) * (math.sqrt(3) / 2.0**63))


@subroutine
def _measure_growth(tree: Tree, work: Work, clique: Any) -> None:
    """The squares of y, in R' y = sqrt(diag(H)) z for random z, estimate each pivot's growth."""
    front = front_at(clique)
    diagonal = tail(tree.reals, diagonal_at(clique))
    probe = tail(tree.reals, probe_at(clique))
    for k in range(clique.frontal_count):
        index = frontals(tree, clique)[k]
        variable = tree.variables[index]
        seed = (tree.labels[2 * index + 1] + np.uint64(1)) * _SCRAMBLE
        for row in range(variable.row, variable.row + variable.dim):
            seed += _SCRAMBLE >> np.uint64(7)
            probe[row] += math.sqrt(diagonal[row]) * _noise(seed)
    dense.substitute_forward(tree.reals, front, work.counting, front.pivot_count, probe, work.front)
    for k in range(clique.frontal_count):
        variable = tree.variables[frontals(tree, clique)[k]]
        for component in range(variable.dim):
            row = variable.row + component
            inverse = inverse_pivot(tree, front, row)
            clique.redundancy -= inverse != 0
            clique.growth = max(clique.growth, probe[row] ** 2, diagonal[row] * inverse**2)
            if inverse == 0 and tree.numbers[layout.holds_at(variable) + component] == 0:
                clique.held_count += 1
                clique.growth = math.inf


@subroutine
def eliminate(tree: Tree, work: Work, index: int) -> bool:
    """False if there is no room."""
    clique = tree.cliques[index]
    if not make_room(tree, work, clique):
        return False
    for at in range(diagonal_at(clique), layout.source_at(clique)):
        tree.reals[at] = 0.0
    if clique.is_root_form:
        _by_qr(tree, work, clique)
    else:
        _share_cholesky(tree, work, index)
    _measure_growth(tree, work, clique)
    tree.state[0].is_imprecise |= is_imprecise(clique)
    return True
