"""The numbers of one clique, by the batch solver's frontal kernels.

They depend only on its lists, its children's numbers and the point of linearisation, so a saved
tree can be computed again bit for bit.
"""

import math
from typing import Any

from factree.elimination.graph import NONE, Indices
from factree.incremental import state
from factree.incremental.state import (
    OK,
    Tree,
    Work,
    children,
    diagonal_at,
    factors_at,
    front_at,
    frontals,
    members,
    separator,
)
from factree.jit import board
from factree.jit.host import LANE_BITS, LANES
from factree.jit.kernel import inline, subroutine
from factree.jit.memory import doubles_at, indices_at, stack_words
from factree.jit.spans import tail, wide, window
from factree.linear import front as dense
from factree.linear import qr
from factree.linear.cholesky import eliminate_in_step
from factree.linear.front import STRIPS_AT_ONCE, Floats, Front, Pivoting, strips, triangle_size
from factree.linear.merging import front_work
from factree.linear.records import Destination, add_record, record_entry, square_jacobians

# Of a diagonal entry. Above the batch solver's, since a pivot here has been through many updates.
LEAST_PIVOTS = 1e-13, 1e-22  # for Cholesky and QR

_LEAST_PIECE, _PIECES_EACH = 20_000, 2  # in cycles; for each thread
_MOST_SHARED_RECORD = 2048  # numbers, on a helper's stack


@inline
def update_entry(t: Tree, front: Front, row: int, column: int) -> int:
    """Of an update's triangle, with row >= column: in strips, or packed by columns for QR."""
    if t.use_qr:
        return front.update + column * front.row_count - ((column * (column + 1)) >> 1) + row
    return front.update + triangle_size(row >> LANE_BITS) + column * LANES + (row & (LANES - 1))


@subroutine
def make_room(t: Tree, w: Work, clique: Any) -> bool:
    """Allocate a clique's numbers, and set `row` for its variables. False if there is no room."""
    own, given, rows = frontals(t, clique), separator(t, clique), 0
    for k in range(len(own)):
        t.variables[own[k]].row, rows = rows, rows + t.variables[own[k]].dim
    clique.pivot_count, padded, rows = rows, strips(rows) * LANES, 0
    for k in range(len(given)):
        t.variables[given[k]].row, rows = padded + rows, rows + t.variables[given[k]].dim
    clique.row_count, c = rows + 1, t.counters[0]
    height = padded + strips(rows + 1) * LANES
    if (height + LANES) * (height + 4 if t.use_qr else 4) > len(w.work) or height >= len(w.targets):
        c.status, c.culprit = state.NEEDS_WORK, height
        return False
    clique.rows = state.allocate(t, clique.row_count, False)
    clique.numbers = state.allocate(t, state.real_size(clique), True)
    if c.status != OK:
        return False
    at = clique.rows
    for k in range(len(given)):
        variable = t.variables[given[k]]
        for component in range(variable.dim):
            t.ints[at], at = state.step_of(variable) + component, at + 1
    for pad in range(at, clique.rows + strips(clique.row_count) * LANES):
        t.ints[pad] = state.ONE if pad == at else state.ZERO
    return True


@inline
def _unpadded(front: Front, row: int) -> int:
    return (
        row
        if row < front.pivot_count
        else row - strips(front.pivot_count) * LANES + front.pivot_count
    )


@inline
def _aim_child(t: Tree, clique: Any, child: Any, targets: Indices, is_first: bool) -> bool:
    """List the rows that a child's go to, and return whether they ascend.

    The first piece of a front's work also takes the child's diagonal.
    """
    given, front, at, ascends = separator(t, child), front_at(clique), 0, True
    source, diagonal = diagonal_at(child) + child.pivot_count, diagonal_at(clique)
    for k in range(len(given)):
        variable = t.variables[given[k]]
        ascends &= at == 0 or targets[at - 1] < variable.row
        for component in range(variable.dim):
            targets[at + component] = variable.row + component
        for own in range(variable.dim if is_first else 0):
            t.reals[diagonal + _unpadded(front, variable.row) + own] += t.reals[source + at + own]
        at += variable.dim
    targets[at] = strips(front.pivot_count) * LANES + front.row_count - 1
    return ascends


@inline
def record_of(t: Tree, factor: Any) -> Floats:
    size = t.shapes.runs[factor.group].record_size
    record: Floats = doubles_at(t.groups[factor.group].records + 8 * factor.row * size, size)
    return record


@inline
def _aim_factor(t: Tree, clique: Any, factor: Any, targets: Indices, is_first: bool) -> None:
    """List the rows that a factor's variables start at, as `_aim_child` does."""
    own, record, run = members(t, factor), record_of(t, factor), t.shapes.runs[factor.group]
    column, front, width = 0, front_at(clique), run.record_size // max(run.height, 1)
    for slot in range(len(own)):
        variable = t.variables[own[slot]]
        targets[slot], at = variable.row, diagonal_at(clique) + _unpadded(front, variable.row)
        for k in range(column, column + variable.dim * is_first):
            square = 0.0 if run.height else record[record_entry(k, k)]
            for line in range(run.height):
                square += record[line * width + k] ** 2
            t.reals[at + k - column] += square
        column += variable.dim


@inline
def _pivoting(t: Tree, clique: Any, room: Floats, is_first: bool) -> Pivoting:
    own, pivoting = frontals(t, clique), Pivoting(room, tail(room, clique.pivot_count))
    for k in range(len(own) * is_first):
        variable = t.variables[own[k]]
        for component in range(variable.dim):
            row = variable.row + component
            pivoting.shifts[row] = t.numbers[state.shifts_of(variable) + component]
            pivoting.floors[row] = t.reals[diagonal_at(clique) + row] * LEAST_PIVOTS[wide(t.use_qr)]
    return pivoting


@inline
def _first_strip(height: int, piece: int, pieces: int) -> int:
    """Pieces of about equal area, in whole groups of strips. The first is never empty."""
    groups = math.ceil(height * math.sqrt(piece / pieces) / STRIPS_AT_ONCE - 0.4)
    return height if piece == pieces else min(groups * STRIPS_AT_ONCE, height)


@subroutine
def by_cholesky(
    t: Tree, w: Work, index: int, piece: int, pieces: int, targets: Indices, square: Floats
) -> None:
    """Assemble and eliminate one of a front's pieces. The last two arguments are scratch."""
    clique, is_first = t.cliques[index], piece == 0
    front, below, held = front_at(clique), children(t, clique), factors_at(t, clique)
    height = strips(front.pivot_count) + strips(front.row_count)
    first, end = _first_strip(height, piece, pieces), _first_strip(height, piece + 1, pieces)
    to = Destination(t.reals, front, first, end)
    dense.clear(t.reals, front, first, end)
    for k in range(len(below)):
        child = t.cliques[below[k]]
        if _aim_child(t, clique, child, targets, is_first):
            dense.add_update(t.reals, front, first, end, front_at(child), targets, 0)
        else:
            dense.add_shuffled_update(t.reals, front, first, end, front_at(child), targets)
    for k in range(len(held)):
        factor = t.factors[held[k]]
        _aim_factor(t, clique, factor, targets, is_first)
        record, run = record_of(t, factor), t.shapes.runs[factor.group]
        if run.height:  # a wide factor gives its Jacobian
            width = run.record_size // run.height
            squared = window(square, 0, record_entry(width, 0))
            square_jacobians(record, run.height, width, squared)
            record = squared
        add_record(to, record, 0, t.shapes, run, targets, 0)
    pivoting = _pivoting(t, clique, w.work, is_first)
    if pieces == 1:
        dense.eliminate(t.reals, front, pivoting, 0, end, (0, end))
    else:
        eliminate_in_step(to, pivoting, w.board, board.PROGRESS)


@subroutine
def stand_by(t: Tree, w: Work) -> None:
    """A helper's part: take pieces of large fronts for as long as updates come."""
    targets = indices_at(stack_words(len(w.targets)), len(w.targets))
    square = doubles_at(stack_words(_MOST_SHARED_RECORD), _MOST_SHARED_RECORD)
    piece = board.await_piece(w.board)
    while piece != board.NO_PIECE:
        by_cholesky(t, w, w.board[board.SUBJECT], piece, w.board[board.PIECES], targets, square)
        board.finish(w.board)
        piece = board.await_piece(w.board)


@inline
def _share_cholesky(t: Tree, w: Work, index: int) -> None:
    """Each entry is computed by the same operations, however the front is cut."""
    clique, pieces = t.cliques[index], 1
    work = front_work(clique.pivot_count, clique.row_count)
    height = strips(clique.pivot_count) + strips(clique.row_count)
    if work >= 2 * _LEAST_PIECE and len(w.square) <= _MOST_SHARED_RECORD:
        w.board[board.DEMAND] += work
        most = _PIECES_EACH * (w.board[board.HELPERS] + 1) if w.board[board.HELPERS] else 1
        pieces = max(1, min(most, work // _LEAST_PIECE, height // (2 * STRIPS_AT_ONCE)))
    if pieces == 1:
        by_cholesky(t, w, index, 0, 1, w.targets, w.square)
        return
    board.offer(w.board, index, pieces)
    piece = board.claim(w.board)
    while piece != board.NO_PIECE:
        by_cholesky(t, w, index, piece, pieces, w.targets, w.square)
        board.finish(w.board)
        piece = board.claim(w.board)
    board.wait_for_pieces(w.board)


@subroutine
def by_qr(t: Tree, w: Work, clique: Any) -> None:
    front, below, held = front_at(clique), children(t, clique), factors_at(t, clique)
    pile = qr.empty_pile(tail(w.work, 2 * front.pivot_count), front, w.pile)
    for k in range(len(below)):
        child = t.cliques[below[k]]
        ascends = _aim_child(t, clique, child, w.targets, True)
        qr.add_child(pile, t.reals, front_at(child), w.targets, 0, ascends)
    for k in range(len(held)):
        factor = t.factors[held[k]]
        _aim_factor(t, clique, factor, w.targets, True)
        qr.add_rows(
            pile, record_of(t, factor), 0, t.shapes, t.shapes.runs[factor.group], w.targets, 0
        )
    qr.finish(pile, _pivoting(t, clique, w.work, True), t.reals, front)


@subroutine
def compute(t: Tree, w: Work, index: int) -> bool:
    clique = t.cliques[index]
    if not make_room(t, w, clique):
        return False
    for at in range(clique.pivot_count + clique.row_count):
        t.reals[diagonal_at(clique) + at] = 0.0
    if t.use_qr:
        by_qr(t, w, clique)
    else:
        _share_cholesky(t, w, index)
    return True


@subroutine
def as_prior(t: Tree, w: Work, source: Any) -> int:
    """A new clique that holds just a copy of another's update; NONE if there is no room."""
    index = state.new_clique(t, w.fresh, (0, wide(source.separator_count), 0, 0))
    if index == NONE:
        return NONE
    prior = t.cliques[index]
    for k in range(source.separator_count):
        separator(t, prior)[k] = separator(t, source)[k]
    if not make_room(t, w, prior):
        return NONE
    size, update = triangle_size(strips(source.row_count)), front_at(source).update
    for at in range(size):
        t.reals[prior.numbers + at] = t.reals[update + at]
    for row in range(source.row_count):
        t.reals[diagonal_at(prior) + row] = t.reals[diagonal_at(source) + source.pivot_count + row]
    return index


@subroutine
def prior_after_step(t: Tree, prior: Any, step: Floats, sides: Floats) -> None:
    """The last row of a prior's update, were its variables linearised `step` further on."""
    front, last = front_at(prior), prior.row_count - 1
    for row in range(last + 1):
        total = t.reals[update_entry(t, front, last, row)]
        for column in range(row if t.use_qr else 0, last):
            total += (
                t.reals[update_entry(t, front, max(row, column), min(row, column))] * step[column]
            )
        sides[row] = total
    for row in range(0 if t.use_qr else last):
        sides[last] += sides[row] * step[row]
