"""The Bayes tree as kernels see it: flat arrays of records, and where each number lies.

A clique's numbers never change. An update makes new cliques and retires the old, which stay whole
until it is confirmed. The numbers of the variables that it changes go to a journal first.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.linear.front import Front, panel_offset, strips, triangle_size
from factree.linear.records import RecordShapes
from factree.runtime.arrays import Floats, Indices
from factree.runtime.host import LANE_BITS, LANES
from factree.runtime.kernel import inline, subroutine
from factree.runtime.memory import doubles_at, indices_at
from factree.runtime.native import call_rows
from factree.runtime.spans import wide, window
from factree.runtime.thread_pool import TaskQueue
from factree.symbolic.quotient import NODE


def _record(*, int64: str, int32: str = "", float64: str = "") -> np.dtype[Any]:
    kinds = (int64, np.int64), (float64, np.float64), (int32, np.int32)
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


# A field in the past tense holds the number of the last pass in which that happened. Those that
# back-substitution reads lie together.
VARIABLE = _record(
    int64="moved pinned touched relinearized created left placed rank_tested in_prior refined mark "
    "changed journaled observed unverified",
    int32="block family size dim clique local row",
)
FACTOR = _record(int64="serial removed renewed linearized", int32="group row clique")
CLIQUE = _record(
    int64="marked born lists rows numbers redundancy",
    float64="growth",  # of rounding errors, in the worst pivot
    int32="parent frontal_count separator_count factor_count child_count pivot_count row_count "
    "held_count origin_size is_root_form source_is_root_form",
)
# A generated kernel, its table of arguments, and the rows that wait for it.
_CALL = "code table rows count"
FAMILY = _record(
    int64=f"{_CALL} chart_code carry_code role translation_size is_vector is_group "
    "is_in_world_axes is_bounded"
)
GROUP = _record(int64=f"{_CALL} members records costs is_equality")
STATE = _record(
    int64="now first_pass is_confirmed status culprit needed marks is_root_form gauge_code "
    "free_clique clique_end int_end real_end "
    "fill held_pivots imprecise_cliques saved_fill saved_held_pivots saved_imprecise_cliques "
    "due saved_due journal retired fresh released touched linearized rank_tested "
    "top orphans locals gathered visited visited_variables checked outdated "
    "relinearized is_imprecise is_unsettled misfits wild_misfits",
    float64="least_pivot noise_scale checked_cost checked_violation due_error",
)

OK, NOT_FINITE, STEP_NOT_FINITE, MALFORMED = range(4)
NEEDS_CLIQUES, NEEDS_INTS, NEEDS_REALS, NEEDS_POOL, NEEDS_WORK, NEEDS_DENSE = range(4, 10)

# What comes before a variable's `block` in `numbers`: the count of factors it has had, and flags.
HEADER = DEGREE = -3
IS_WAITING = -2
IS_DUE = -1
# What holds a component: the user, a bound, or the lack of a measurement.
FIXED = np.inf
AT_BOUND = 1.0
UNMEASURED = -1.0
# Where `numbers` has those two.
ZERO = 0
ONE = 1
LEAST_CAPACITY = 64  # of any list of rows
_USUAL_DEGREE = 16


class Tree(NamedTuple):
    variables: Annotated[NDArray[Any], VARIABLE]
    factors: Annotated[NDArray[Any], FACTOR]
    cliques: Annotated[NDArray[Any], CLIQUE]
    ints: Indices
    reals: Floats
    numbers: Floats
    labels: NDArray[np.uint64]  # each variable's family's number, and its id
    free_blocks: NDArray[np.int64]  # the first of each size class: of ints, then of reals
    due: Indices  # variables that must be linearised again
    families: Annotated[NDArray[Any], FAMILY]
    groups: Annotated[NDArray[Any], GROUP]  # they linearise at the linearisation points
    trial_groups: Annotated[NDArray[Any], GROUP]  # and these at the estimates
    shapes: RecordShapes
    gauge: Floats  # the generators of the motions that relative factors cannot see
    state: Annotated[NDArray[Any], STATE]


class Work(NamedTuple):
    """Lists, whose lengths are the fields of the same names in the state, and scratch."""

    retired: Indices
    fresh: Indices
    released: Indices
    saved_due: Indices
    touched: Indices
    linearized: Indices
    rank_tested: Indices
    top: Indices
    orphans: Indices
    locals: Indices
    gathered: Indices
    visited: Indices
    visited_variables: Indices
    checked: Indices
    own_factors: Indices
    journal: Floats
    pool: Indices
    flags: NDArray[np.bool_]
    nodes: Annotated[NDArray[Any], NODE]
    targets: Indices
    counting: Indices  # 0, 1, 2, ...
    front: Floats
    square: Floats
    misses: Floats
    dense: Floats
    qr_state: NDArray[np.int64]
    task_queue: TaskQueue


@inline
def step_at(variable: Any) -> int:
    """The solution of the linear system. The linearisation point comes before it, at `block`."""
    return wide(variable.block + variable.size)


@inline
def propagated_at(variable: Any) -> int:
    """The step that the cliques below last saw."""
    return wide(variable.block + variable.size + variable.dim)


@inline
def applied_at(variable: Any) -> int:
    """The step that leads to the estimate: the same, unless it had to be shortened."""
    return wide(variable.block + variable.size + 2 * variable.dim)


@inline
def verified_at(variable: Any) -> int:
    """The applied step at which its factors were last compared with their linear models."""
    return wide(variable.block + variable.size + 3 * variable.dim)


@inline
def holds_at(variable: Any) -> int:
    """For each component: 0, FIXED or UNMEASURED."""
    return wide(variable.block + variable.size + 4 * variable.dim)


@inline
def information_at(variable: Any) -> int:
    """The diagonal of H, which turns steps into standard deviations."""
    return wide(variable.block + variable.size + 5 * variable.dim)


@inline
def estimate_at(variable: Any) -> int:
    return wide(variable.block + variable.size + 6 * variable.dim)


@inline
def guess_at(variable: Any) -> int:
    """The value that it was last set to. This and what follows are not in the journal."""
    return wide(variable.block + 2 * variable.size + 6 * variable.dim)


@inline
def previous_at(variable: Any) -> int:
    """The applied step before this pass."""
    return wide(variable.block + 3 * variable.size + 6 * variable.dim)


@inline
def lower_at(variable: Any) -> int:
    """The lower bounds and then the upper ones, if its family has any."""
    return wide(variable.block + 3 * variable.size + 7 * variable.dim)


@inline
def contains(listed: Indices, index: int) -> bool:
    found = False
    for k in range(len(listed)):
        found |= listed[k] == index
    return found


@inline
def copy(numbers: Floats, source: int, target: int, count: int) -> None:
    for k in range(count):
        numbers[target + k] = numbers[source + k]


@inline
def remember(tree: Tree, journal: Floats, variable: Any) -> None:
    """Put a variable's numbers in the journal before an update first changes them."""
    remember_block(tree, journal, variable, variable)


@inline
def remember_block(tree: Tree, journal: Floats, variable: Any, shape: Any) -> None:
    state = tree.state[0]
    if variable.journaled < state.first_pass:
        variable.journaled = state.now
        start = shape.block + HEADER
        count = guess_at(shape) - start
        entry = window(journal, state.journal, count + 2)
        numbers = window(tree.numbers, start, count)
        for k in range(count):
            entry[k] = numbers[k]
        entry[count] = start
        entry[count + 1] = count
        state.journal += count + 2


@inline
def is_waiting(tree: Tree, variable: Any) -> bool:
    return bool(tree.numbers[variable.block + IS_WAITING] != 0)


@inline
def sharing(tree: Tree, variable: Any) -> float:
    """How many times more factors it has had than an ordinary variable; at least 1."""
    degree: float = tree.numbers[variable.block + DEGREE]
    return max(degree / _USUAL_DEGREE, 1.0)


@inline
def frontals(tree: Tree, clique: Any) -> Indices:
    return window(tree.ints, clique.lists, clique.frontal_count)


@inline
def separator(tree: Tree, clique: Any) -> Indices:
    return window(tree.ints, clique.lists + clique.frontal_count, clique.separator_count)


@inline
def factors_at(tree: Tree, clique: Any) -> Indices:
    start = clique.lists + clique.frontal_count + clique.separator_count
    return window(tree.ints, start, clique.factor_count)


@inline
def children(tree: Tree, clique: Any) -> Indices:
    start = clique.lists + list_size(clique) - clique.child_count
    return window(tree.ints, start, clique.child_count)


@inline
def list_size(clique: Any) -> int:
    return wide(
        clique.frontal_count + clique.separator_count + clique.factor_count + clique.child_count
    )


@inline
def is_prior(clique: Any) -> bool:
    """What marginalisation leaves is a clique with nothing of its own: just an update."""
    return bool(clique.frontal_count + clique.factor_count == 0)


@inline
def members(tree: Tree, factor: Any) -> Indices:
    arity = tree.shapes.runs[factor.group].arity
    found: Indices = indices_at(tree.groups[factor.group].members + 4 * factor.row * arity, arity)
    return found


@inline
def height_of(tree: Tree, factor: Any) -> int:
    return wide(tree.shapes.runs[factor.group].height)


@inline
def width_of(tree: Tree, factor: Any) -> int:
    """Of its [J r]."""
    run = tree.shapes.runs[factor.group]
    width = 1
    for slot in range(run.arity):
        width += tree.shapes.slot_sizes[run.first_slot + slot]
    return width


@inline
def jacobian_in(tree: Tree, groups: NDArray[Any], factor: Any) -> Floats:
    """The whitened [J r], by rows."""
    size = tree.shapes.runs[factor.group].record_size
    record: Floats = doubles_at(groups[factor.group].records + 8 * factor.row * size, size)
    return record


@inline
def cost_in(groups: NDArray[Any], factor: Any) -> float:
    """NaN if the Jacobian is not finite."""
    cost: float = doubles_at(groups[factor.group].costs + 8 * factor.row, 1)[0]
    return cost


@inline
def front_at(clique: Any) -> Front:
    height = strips(clique.pivot_count) + strips(clique.row_count)
    update = clique.numbers + panel_offset(clique.pivot_count, height)
    return Front(wide(clique.pivot_count), wide(clique.row_count), 0, clique.numbers, update)


@inline
def update_size(clique: Any) -> int:
    return triangle_size(strips(clique.row_count))


@inline
def triangle_entry(is_root_form: int, size: int, row: int, column: int) -> int:
    """Of an update, with row >= column. It is H in strips, or R' packed by columns."""
    if is_root_form:
        return column * size - ((column * (column + 1)) >> 1) + row
    return triangle_size(row >> LANE_BITS) + column * LANES + (row & (LANES - 1))


@inline
def diagonal_at(clique: Any) -> int:
    """The diagonal of H on its pivots and rows, summed over the factors at and below it."""
    return wide(front_at(clique).update + update_size(clique))


@inline
def probe_at(clique: Any) -> int:
    """A simulated rounding error on its pivots and rows, carried through forward substitution."""
    return wide(diagonal_at(clique) + clique.pivot_count + clique.row_count)


@inline
def source_at(clique: Any) -> int:
    """For a prior: the update as it was made, and then the values at which it was."""
    return wide(probe_at(clique) + clique.pivot_count + clique.row_count + LANES)


@inline
def real_size(clique: Any) -> int:
    source_size = update_size(clique) + clique.origin_size if is_prior(clique) else 0
    return wide(source_at(clique) + source_size - clique.numbers)


@inline
def enlist(call: Any, row: int) -> None:
    """Add a row to those that a generated kernel will next run on."""
    indices_at(call.rows, call.count + 1)[call.count] = row
    call.count += 1


@subroutine
def run_enlisted(calls: NDArray[Any]) -> None:
    for index in range(len(calls)):
        call = calls[index]
        if call.count:
            call_rows(call.code, call.table, 0, call.count)
            call.count = 0


@subroutine
def linearize(tree: Tree, groups: NDArray[Any], listed: Indices) -> None:
    for k in range(len(listed)):
        factor = tree.factors[listed[k]]
        enlist(groups[factor.group], factor.row)
    run_enlisted(groups)


@inline
def _step_within_bounds(tree: Tree, variable: Any) -> None:
    for k in range(variable.dim):
        point = tree.numbers[variable.block + k]
        reached = point + tree.numbers[applied_at(variable) + k]
        lower = tree.numbers[lower_at(variable) + k]
        estimate = min(max(reached, lower), tree.numbers[lower_at(variable) + variable.dim + k])
        tree.numbers[estimate_at(variable) + k] = estimate
        if estimate != reached:
            tree.numbers[applied_at(variable) + k] = estimate - point


@subroutine
def update_estimates(tree: Tree, listed: Indices) -> None:
    """From the applied steps. A variable with none keeps the bits of its value."""
    for k in range(len(listed)):
        variable = tree.variables[listed[k]]
        applied = window(tree.numbers, applied_at(variable), variable.dim)
        moves = applied[0] != 0
        for component in range(0 if moves else len(applied)):
            moves |= applied[component] != 0
        if tree.families[variable.family].is_bounded:
            _step_within_bounds(tree, variable)
        elif moves:
            enlist(tree.families[variable.family], variable.block)
        else:
            copy(tree.numbers, variable.block, estimate_at(variable), variable.size)
    run_enlisted(tree.families)


@inline
def has_dense_room(tree: Tree, work: Work, size: int) -> bool:
    if size > len(work.dense):
        tree.state[0].status = NEEDS_DENSE
        tree.state[0].needed = size
    return size <= len(work.dense)
