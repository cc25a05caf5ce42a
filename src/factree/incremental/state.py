"""A smoother as its kernels see it: flat arrays, and the allocator of its cliques.

A clique's numbers never change. An update makes new cliques and retires the old, which stay
whole until it is confirmed; the few numbers that it overwrites go to a journal first.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.elimination.graph import NONE, Indices
from factree.jit.board import Board
from factree.jit.host import LANES
from factree.jit.kernel import inline, subroutine
from factree.jit.memory import indices_at
from factree.jit.native import call_rows
from factree.jit.spans import wide, window
from factree.linear.front import TILE_SIZE, Floats, Front, panel_offset, strips, triangle_size
from factree.linear.records import RecordShapes


def _record(wide_fields: str, narrow_fields: str = "") -> np.dtype[Any]:
    fields = [(name, np.int64) for name in wide_fields.split()]
    return np.dtype([*fields, *((name, np.int32) for name in narrow_fields.split())], align=True)


# Fields in the past tense hold the number of the last pass in which that happened.
VARIABLE = _record(
    "moved left observed created pinned changed weakened touched relinearized",
    "block family size dim clique local row",
)
FACTOR = _record("serial removed", "group row clique")
CLIQUE = _record(
    "marked born lists rows numbers",
    "parent frontal_count separator_count factor_count child_count pivot_count row_count",
)
RUNNER = _record("code table rows count members records costs")  # a family's or a group's kernel
COUNTERS = _record(
    "now first_pass is_confirmed status culprit "
    "free_clique clique_end int_end real_end panel_entries saved_panel_entries "
    "due saved_due journal retired fresh released weak touched "
    "top orphans locals gathered relinearized is_unsettled"
)

OK, NOT_FINITE, STEP_NOT_FINITE, MALFORMED = range(4)
NEEDS_CLIQUES, NEEDS_INTS, NEEDS_REALS, NEEDS_POOL, NEEDS_WORK, NEEDS_JOURNAL = range(4, 10)

# A variable's block in `numbers`: two flags, then its point of linearisation, its step, the step
# that the cliques below last saw, its shifts (infinite if held), and room for its estimate.
# `block` is where the point starts. The first two numbers of all are 0 and 1.
IS_WAITING, IS_DUE = -2, -1
ZERO, ONE = 0, 1
SIZE_CLASSES = 256
LEAST_CAPACITY = 64  # of any list of rows


class Tree(NamedTuple):
    variables: NDArray[Any]
    factors: NDArray[Any]
    cliques: NDArray[Any]
    ints: Indices
    reals: Floats
    numbers: Floats
    free_blocks: NDArray[np.int64]  # the first of each size class: of ints, then of reals
    due: Indices  # variables whose steps have passed the threshold
    families: NDArray[Any]
    groups: NDArray[Any]
    shapes: RecordShapes
    counters: NDArray[Any]
    use_qr: bool


class Work(NamedTuple):
    """Lists, whose lengths are the counters of the same names, and scratch."""

    retired: Indices
    fresh: Indices
    released: Indices
    saved_due: Indices
    weak: Indices
    touched: Indices
    top: Indices
    orphans: Indices
    locals: Indices
    gathered: Indices
    journal: Floats
    pool: Indices
    flags: NDArray[np.bool_]
    nodes: NDArray[Any]
    targets: Indices
    work: Floats
    square: Floats
    pile: NDArray[np.int64]
    board: Board


def fresh_variable(block: int, family: int, size: int, dim: int) -> tuple[int, ...]:
    return *[0] * 9, block, family, size, dim, NONE, 0, 0


@inline
def step_of(variable: Any) -> int:
    return wide(variable.block + variable.size)


@inline
def seen_step_of(variable: Any) -> int:
    return wide(variable.block + variable.size + variable.dim)


@inline
def shifts_of(variable: Any) -> int:
    return wide(variable.block + variable.size + 2 * variable.dim)


@inline
def estimate_of(variable: Any) -> int:
    return wide(variable.block + variable.size + 3 * variable.dim)


@inline
def frontals(t: Tree, clique: Any) -> Indices:
    return window(t.ints, clique.lists, clique.frontal_count)


@inline
def separator(t: Tree, clique: Any) -> Indices:
    return window(t.ints, clique.lists + clique.frontal_count, clique.separator_count)


@inline
def factors_at(t: Tree, clique: Any) -> Indices:
    start = clique.lists + clique.frontal_count + clique.separator_count
    return window(t.ints, start, clique.factor_count)


@inline
def children(t: Tree, clique: Any) -> Indices:
    return window(t.ints, clique.lists + list_size(clique) - clique.child_count, clique.child_count)


@inline
def list_size(clique: Any) -> int:
    return wide(
        clique.frontal_count + clique.separator_count + clique.factor_count + clique.child_count
    )


@inline
def members(t: Tree, factor: Any) -> Indices:
    arity = t.shapes.runs[factor.group].arity
    found: Indices = indices_at(t.groups[factor.group].members + 4 * factor.row * arity, arity)
    return found


@inline
def panel_size(clique: Any) -> int:
    return panel_offset(clique.pivot_count, strips(clique.pivot_count) + strips(clique.row_count))


@inline
def front_at(clique: Any) -> Front:
    """A clique with no frontal variables is a *prior*: what marginalisation left, as an update."""
    update = clique.numbers + panel_size(clique)
    return Front(wide(clique.pivot_count), wide(clique.row_count), 0, clique.numbers, update)


@inline
def diagonal_at(clique: Any) -> int:
    """The diagonal of H on its pivots and rows, summed over the factors at and below it."""
    return wide(clique.numbers + panel_size(clique) + triangle_size(strips(clique.row_count)))


@inline
def real_size(clique: Any) -> int:
    return wide(diagonal_at(clique) - clique.numbers + clique.pivot_count + clique.row_count)


@inline
def _size_class(size: int) -> tuple[int, int]:
    """Sizes are rounded up to four a doubling, in units of LANES."""
    units, shift = max(strips(size), 1), 0
    while (units - 1) >> shift >= 8:
        shift += 1
    steps = ((units - 1) >> shift) + 1
    return 4 * shift + steps, (steps << shift) * LANES


@subroutine
def allocate(t: Tree, size: int, is_real: bool) -> int:
    """A block of `ints` or `reals`; if there is no room, NONE and a status that says so."""
    c, (kind, rounded) = t.counters[0], _size_class(size)
    start = t.free_blocks[kind + SIZE_CLASSES * is_real]
    if start != NONE:
        t.free_blocks[kind + SIZE_CLASSES * is_real] = (
            wide(t.reals[start]) if is_real else t.ints[start]
        )
    elif is_real and c.real_end + rounded + TILE_SIZE <= len(t.reals):  # tiles are read whole
        start, c.real_end = c.real_end, c.real_end + rounded
    elif not is_real and c.int_end + rounded <= len(t.ints):
        start, c.int_end = c.int_end, c.int_end + rounded
    else:
        c.status, c.culprit = NEEDS_REALS if is_real else NEEDS_INTS, rounded
    return wide(start)


@subroutine
def release(t: Tree, start: int, size: int, is_real: bool) -> None:
    if start != NONE:
        kind = _size_class(size)[0] + SIZE_CLASSES * is_real
        if is_real:
            t.reals[start] = t.free_blocks[kind]
        else:
            t.ints[start] = t.free_blocks[kind]
        t.free_blocks[kind] = start


@subroutine
def new_clique(t: Tree, fresh: Indices, counts: tuple[int, int, int, int]) -> int:
    """With room for that many frontals, separator variables, factors and children; or NONE."""
    c = t.counters[0]
    index = c.free_clique if c.free_clique != NONE else c.clique_end
    if index >= len(t.cliques):
        c.status = NEEDS_CLIQUES
        return NONE
    clique = t.cliques[index]
    if index == c.free_clique:
        c.free_clique = clique.parent
    else:
        c.clique_end += 1
    fresh[c.fresh], c.fresh = index, c.fresh + 1
    clique.frontal_count, clique.separator_count, clique.factor_count, clique.child_count = counts
    clique.born, clique.marked, clique.parent, clique.rows, clique.numbers = (
        c.now,
        0,
        NONE,
        NONE,
        NONE,
    )
    clique.lists = allocate(t, list_size(clique), False)
    return wide(index) if c.status == OK else NONE


@subroutine
def release_numbers(t: Tree, clique: Any) -> None:
    release(t, clique.numbers, real_size(clique), True)
    release(t, clique.rows, clique.row_count, False)
    clique.numbers = clique.rows = NONE


@subroutine
def free_clique(t: Tree, index: int) -> None:
    clique, c = t.cliques[index], t.counters[0]
    release_numbers(t, clique)
    release(t, clique.lists, list_size(clique), False)
    clique.lists, clique.parent, c.free_clique = NONE, c.free_clique, index


@subroutine
def link(t: Tree, index: int) -> None:
    """Make a clique the home of its variables, factors and children."""
    clique = t.cliques[index]
    own, held, below = frontals(t, clique), factors_at(t, clique), children(t, clique)
    for k in range(len(own)):
        t.variables[own[k]].clique = index
    for k in range(len(held)):
        t.factors[held[k]].clique = index
    for k in range(len(below)):
        t.cliques[below[k]].parent = index


@subroutine
def retire_leaving(t: Tree, w: Work, index: int) -> None:
    c, clique = t.counters[0], t.cliques[index]
    w.retired[c.retired], c.retired = index, c.retired + 1
    for k in range(clique.frontal_count):
        t.variables[frontals(t, clique)[k]].clique = NONE
    for k in range(clique.factor_count):
        w.released[c.released], c.released = factors_at(t, clique)[k], c.released + 1
    for k in range(clique.child_count):
        child = children(t, clique)[k]
        if t.cliques[child].frontal_count == 0:
            w.retired[c.retired], c.retired = child, c.retired + 1


@inline
def swap_child(t: Tree, clique: Any, old: int, new: int) -> None:
    below = children(t, clique)
    for k in range(len(below)):
        below[k] = new if below[k] == old else below[k]


@inline
def entries_of(clique: Any) -> int:
    """About how many entries of R it holds."""
    return wide(clique.pivot_count * (clique.pivot_count // 2 + clique.row_count))


@inline
def remember(t: Tree, journal: Floats, start: int, end: int) -> None:
    """Journal `numbers[start:end]` before it is overwritten."""
    at = t.counters[0].journal
    for k in range(end - start):
        journal[at + k] = t.numbers[start + k]
    journal[at + end - start], journal[at + end - start + 1] = start, end
    t.counters[0].journal = at + end - start + 2


@inline
def enlist(runner: Any, row: int) -> None:
    indices_at(runner.rows, runner.count + 1)[runner.count] = row
    runner.count += 1


@subroutine
def run_enlisted(runners: NDArray[Any]) -> None:
    for index in range(len(runners)):
        runner = runners[index]
        if runner.count:
            call_rows(runner.code, runner.table, 0, runner.count)
            runner.count = 0
