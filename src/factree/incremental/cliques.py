"""The numbers of one clique, by the batch solver's frontal kernels.

They depend only on its lists, its children's numbers and the point of linearisation, so a saved
tree can be computed again bit for bit.
"""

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
from factree.jit.host import LANE_BITS, LANES
from factree.jit.kernel import inline, subroutine
from factree.jit.memory import doubles_at
from factree.jit.spans import tail, wide, window
from factree.linear import front as dense
from factree.linear import qr
from factree.linear.front import Floats, Front, Pivoting, strips, triangle_size
from factree.linear.records import Destination, add_record, record_entry, square_jacobians

# Of a diagonal entry. Above the batch solver's, since a pivot here has been through many updates.
LEAST_PIVOTS = 1e-13, 1e-22  # for Cholesky and QR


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
def _aim_child(t: Tree, clique: Any, child: Any, targets: Indices) -> bool:
    """List the rows that a child's go to, and take its diagonal. Returns whether they ascend."""
    given, front, at, ascends = separator(t, child), front_at(clique), 0, True
    source, diagonal = diagonal_at(child) + child.pivot_count, diagonal_at(clique)
    for k in range(len(given)):
        variable = t.variables[given[k]]
        ascends &= at == 0 or targets[at - 1] < variable.row
        for component in range(variable.dim):
            targets[at] = variable.row + component
            t.reals[diagonal + _unpadded(front, variable.row) + component] += t.reals[source + at]
            at += 1
    targets[at] = strips(front.pivot_count) * LANES + front.row_count - 1
    return ascends


@inline
def record_of(t: Tree, factor: Any) -> Floats:
    size = t.shapes.runs[factor.group].record_size
    record: Floats = doubles_at(t.groups[factor.group].records + 8 * factor.row * size, size)
    return record


@inline
def _aim_factor(t: Tree, clique: Any, factor: Any, targets: Indices) -> None:
    """List the rows that a factor's variables start at, and take its diagonal."""
    own, record, run = members(t, factor), record_of(t, factor), t.shapes.runs[factor.group]
    column, front, width = 0, front_at(clique), run.record_size // max(run.height, 1)
    for slot in range(len(own)):
        variable = t.variables[own[slot]]
        targets[slot], at = variable.row, diagonal_at(clique) + _unpadded(front, variable.row)
        for k in range(column, column + variable.dim):
            square = 0.0 if run.height else record[record_entry(k, k)]
            for line in range(run.height):
                square += record[line * width + k] ** 2
            t.reals[at + k - column] += square
        column += variable.dim


@inline
def _pivoting(t: Tree, clique: Any, room: Floats) -> Pivoting:
    own, pivoting = frontals(t, clique), Pivoting(room, tail(room, clique.pivot_count))
    for k in range(len(own)):
        variable = t.variables[own[k]]
        for component in range(variable.dim):
            row = variable.row + component
            pivoting.shifts[row] = t.numbers[state.shifts_of(variable) + component]
            pivoting.floors[row] = t.reals[diagonal_at(clique) + row] * LEAST_PIVOTS[wide(t.use_qr)]
    return pivoting


@subroutine
def by_cholesky(t: Tree, w: Work, clique: Any) -> None:
    front, below, held = front_at(clique), children(t, clique), factors_at(t, clique)
    to = Destination(t.reals, front, 0, strips(front.pivot_count) + strips(front.row_count))
    dense.clear(t.reals, front, 0, to.end)
    for k in range(len(below)):
        child = t.cliques[below[k]]
        if _aim_child(t, clique, child, w.targets):
            dense.add_update(t.reals, front, 0, to.end, front_at(child), w.targets, 0)
        else:
            dense.add_shuffled_update(t.reals, front, front_at(child), w.targets)
    for k in range(len(held)):
        factor = t.factors[held[k]]
        _aim_factor(t, clique, factor, w.targets)
        record, run = record_of(t, factor), t.shapes.runs[factor.group]
        if run.height:  # a wide factor gives its Jacobian
            width = run.record_size // run.height
            squared = window(w.square, 0, record_entry(width, 0))
            square_jacobians(record, run.height, width, squared)
            record = squared
        add_record(to, record, 0, t.shapes, run, w.targets, 0)
    dense.eliminate(t.reals, front, _pivoting(t, clique, w.work), 0, to.end, (0, to.end))


@subroutine
def by_qr(t: Tree, w: Work, clique: Any) -> None:
    front, below, held = front_at(clique), children(t, clique), factors_at(t, clique)
    pile = qr.empty_pile(tail(w.work, 2 * front.pivot_count), front, w.pile)
    for k in range(len(below)):
        child = t.cliques[below[k]]
        ascends = _aim_child(t, clique, child, w.targets)
        qr.add_child(pile, t.reals, front_at(child), w.targets, 0, ascends)
    for k in range(len(held)):
        factor = t.factors[held[k]]
        _aim_factor(t, clique, factor, w.targets)
        qr.add_rows(
            pile, record_of(t, factor), 0, t.shapes, t.shapes.runs[factor.group], w.targets, 0
        )
    qr.finish(pile, _pivoting(t, clique, w.work), t.reals, front)


@subroutine
def compute(t: Tree, w: Work, clique: Any) -> bool:
    if not make_room(t, w, clique):
        return False
    for at in range(clique.pivot_count + clique.row_count):
        t.reals[diagonal_at(clique) + at] = 0.0
    if t.use_qr:
        by_qr(t, w, clique)
    else:
        by_cholesky(t, w, clique)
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
