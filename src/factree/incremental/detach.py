"""The first half of a pass: find the top of the tree that must be redone, and linearise it."""

import math
from typing import Any

from factree.incremental import arena, layout, priors
from factree.incremental.elimination import count_in_totals
from factree.incremental.layout import (
    IS_DUE,
    Tree,
    Work,
    children,
    factors_at,
    frontals,
    is_prior,
    members,
    separator,
)
from factree.incremental.restatement import restated
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import wide, window

# An event is one of these and a variable's slot, or for the last three a factor's.
CREATE, RELINEARIZE, SET, TOUCH, TEST_RANK, LEAVE, ADD, REMOVE, RENEW = range(9)

# What a pass relinearises besides, as bits. A move is free if its cliques are redone anyway.
FREE_MOVES = 1
LARGE_PRIORS = 2
DUE = 4

# A larger prior costs about as much to restate as to eliminate, so it is not moved for free.
_MOST_ROWS_OF_SMALL_PRIOR = 48
_LEAST_SUMMED = 64
_MOVES_PER_DOUBLING = 8


@subroutine
def _mark_path(tree: Tree, top: Indices, index: int) -> None:
    """From a clique to its root."""
    state = tree.state[0]
    while index != NONE and tree.cliques[index].marked != state.now:
        tree.cliques[index].marked = state.now
        top[state.top] = index
        state.top += 1
        index = tree.cliques[index].parent


@subroutine
def _mark_variable(tree: Tree, work: Work, index: int, moves: int, is_tested: int) -> bool:
    """Returns whether the top must reach all its factors. One that waits is tested again."""
    state = tree.state[0]
    variable = tree.variables[index]
    _mark_path(tree, work.top, variable.clique)
    if (is_tested or layout.is_waiting(tree, variable)) and variable.rank_tested != state.now:
        variable.rank_tested = state.now
        work.rank_tested[state.rank_tested] = index
        state.rank_tested += 1
    is_placed = variable.placed == state.now
    if is_placed or (variable.clique != NONE and (moves or variable.rank_tested == state.now)):
        variable.moved = state.now
    return bool(variable.moved == state.now)


@inline
def _is_due_to_move(count: int) -> bool:
    """Summed factors hold their variables' points still, so these move each time that their count
    has grown by an eighth or so."""
    are_many = count >= _LEAST_SUMMED
    while count & 1 == 0:
        count >>= 1
    return are_many and count < 2 * _MOVES_PER_DOUBLING


@inline
def _take_factor_event(tree: Tree, work: Work, kind: int, index: int) -> bool:
    state = tree.state[0]
    factor = tree.factors[index]
    if kind == ADD:
        factor.clique = NONE
        work.gathered[state.gathered] = index
        state.gathered += 1
    else:
        factor.removed = state.now if kind == REMOVE else factor.removed
        factor.renewed = state.now
        _mark_path(tree, work.top, factor.clique)
    own = members(tree, factor)
    least_degree = math.inf
    for slot in range(len(own) if kind == ADD else 0):
        variable = tree.variables[own[slot]]
        variable.observed = state.now
        layout.remember(tree, work.journal, variable)
        tree.numbers[variable.block + layout.DEGREE] += 1
        least_degree = min(least_degree, tree.numbers[variable.block + layout.DEGREE])
    moves = 1 if kind == ADD and _is_due_to_move(wide(least_degree)) else 0
    reaches_down = False
    for slot in range(len(own)):
        reaches_down |= _mark_variable(tree, work, own[slot], moves, 0)
    return reaches_down


@subroutine
def take_events(tree: Tree, work: Work, events: Indices) -> bool:
    """Mark what the events touch, but for those that leave. Returns whether any variable moves."""
    state = tree.state[0]
    reaches_down = False
    for at in range(0, len(events), 2):
        kind = events[at]
        index = events[at + 1]
        if kind >= ADD:
            reaches_down |= _take_factor_event(tree, work, kind, index)
        elif kind != LEAVE:
            variable = tree.variables[index]
            if kind == CREATE:
                variable.clique = NONE
                variable.created = state.now
                work.locals[state.locals] = index
                state.locals += 1
            if kind == SET:
                variable.placed = state.now
            moves = 1 if kind in (RELINEARIZE, SET) else 0
            is_tested = 1 if kind in (CREATE, TEST_RANK) else 0
            reaches_down |= _mark_variable(tree, work, index, moves, is_tested)
    return reaches_down


@subroutine
def take_due(tree: Tree, work: Work) -> None:
    state = tree.state[0]
    for k in range(state.due):
        variable = tree.variables[tree.due[k]]
        layout.remember(tree, work.journal, variable)
        tree.numbers[variable.block + IS_DUE] = 0.0
        _mark_variable(tree, work, tree.due[k], 1, 0)
    state.due = 0


@inline
def _count_priors(tree: Tree, clique: Any) -> int:
    count = 0
    for k in range(clique.child_count):
        count += is_prior(tree.cliques[children(tree, clique)[k]])
    return count


@inline
def _is_spent_leaf(tree: Tree, index: int) -> bool:
    """Whether a clique's update is already the prior that its one variable would leave behind."""
    if index == NONE or tree.cliques[index].parent == NONE:
        return False
    clique = tree.cliques[index]
    is_leaf = clique.frontal_count == 1 and _count_priors(tree, clique) == clique.child_count
    is_current = clique.marked != tree.state[0].now
    return bool(is_leaf and is_current and _count_priors(tree, tree.cliques[clique.parent]) == 0)


@subroutine
def take_leaving(tree: Tree, work: Work, events: Indices) -> bool:
    """Returns whether any variable leaves. The oldest of a window mostly needs no elimination."""
    any_leaves = False
    for at in range(0, len(events), 2):
        if events[at] != LEAVE:
            continue
        any_leaves = True
        variable = tree.variables[events[at + 1]]
        variable.left = tree.state[0].now
        index = variable.clique
        if not _is_spent_leaf(tree, index):
            _mark_path(tree, work.top, index)
            continue
        leaf = tree.cliques[index]
        prior = priors.prior_from(tree, work, leaf)
        if prior == NONE:
            break
        arena.swap_child(tree, tree.cliques[leaf.parent], index, prior)
        tree.cliques[prior].parent = leaf.parent
        leaf.marked = -1 - prior  # which says how to undo it
        count_in_totals(tree, leaf, -1)
        arena.retire_marginalized(tree, work, index)
    return any_leaves


@inline
def _any_moves(tree: Tree, variables: Indices, or_leaves: bool) -> bool:
    now = tree.state[0].now
    for k in range(len(variables)):
        variable = tree.variables[variables[k]]
        if variable.moved == now or (or_leaves and variable.left == now):
            return True
    return False


@inline
def _adopt_orphan(tree: Tree, work: Work, index: int, relinearize: int) -> None:
    """Its variables must stay where it was linearised, unless it is a prior, which can follow."""
    state = tree.state[0]
    work.orphans[state.orphans] = index
    state.orphans += 1
    orphan = tree.cliques[index]
    given = separator(tree, orphan)
    follows = is_prior(orphan) and (
        orphan.row_count <= _MOST_ROWS_OF_SMALL_PRIOR
        or relinearize & LARGE_PRIORS != 0
        or _any_moves(tree, given, False)
    )
    for k in range(len(given)):
        if not follows:
            tree.variables[given[k]].pinned = state.now
        if is_prior(orphan):
            tree.variables[given[k]].in_prior = state.now


@subroutine
def gather_top(tree: Tree, work: Work, reaches_down: bool, relinearize: int) -> None:
    """Extend the top to each clique with a variable that moves or leaves; list what it holds."""
    state = tree.state[0]
    done = 0
    while done < state.top:
        clique = tree.cliques[work.top[done]]
        done += 1
        for k in range(clique.frontal_count):
            work.locals[state.locals] = frontals(tree, clique)[k]
            state.locals += 1
        for k in range(clique.factor_count):
            index = factors_at(tree, clique)[k]
            if tree.factors[index].removed != state.now:
                work.gathered[state.gathered] = index
                state.gathered += 1
        for k in range(clique.child_count):
            index = children(tree, clique)[k]
            child = tree.cliques[index]
            if child.marked == state.now:
                continue
            if (
                reaches_down
                and not is_prior(child)
                and _any_moves(tree, separator(tree, child), True)
            ):
                _mark_path(tree, work.top, index)
            else:
                _adopt_orphan(tree, work, index, relinearize)


@inline
def _move_point(tree: Tree, work: Work, variable: Any) -> None:
    """To its estimate, or to the value that it was set to. One that is there has not moved."""
    state = tree.state[0]
    is_set = variable.placed == state.now
    moves = is_set
    for k in range(variable.dim):
        moves |= tree.numbers[layout.applied_at(variable) + k] != 0
    variable.moved = state.now if moves else 0
    if moves:
        state.relinearized += variable.relinearized < state.first_pass
        variable.relinearized = state.now
        layout.remember(tree, work.journal, variable)
        estimate = layout.estimate_at(variable)
        if is_set:
            layout.copy(tree.numbers, layout.guess_at(variable), estimate, variable.size)
        layout.copy(tree.numbers, estimate, variable.block, variable.size)


@subroutine
def move_points(tree: Tree, work: Work, relinearize: int) -> bool:
    """Move linearisation points to the estimates. False if there is no room for the priors."""
    state = tree.state[0]
    for k in range(state.locals):
        variable = tree.variables[work.locals[k]]
        if variable.touched < state.first_pass:
            variable.touched = state.now
            work.touched[state.touched] = work.locals[k]
            state.touched += 1
        if variable.moved == state.now or (
            relinearize & FREE_MOVES and variable.pinned != state.now
        ):
            _move_point(tree, work, variable)
    for k in range(state.orphans):
        old = tree.cliques[work.orphans[k]]
        if is_prior(old) and (
            old.is_root_form != state.is_root_form or _any_moves(tree, separator(tree, old), False)
        ):
            index = restated(tree, work, old)
            if index == NONE:
                return False
            arena.retire(tree, work, work.orphans[k])
            work.orphans[k] = index
    for k in range(state.locals):
        variable = tree.variables[work.locals[k]]
        if variable.moved == state.now:
            for at in range(layout.step_at(variable), layout.holds_at(variable)):
                tree.numbers[at] = 0.0
    return True


@subroutine
def linearize_top(tree: Tree, work: Work) -> bool:
    """The factors that are new, or have moved. If any is not finite, `checked` lists those."""
    state = tree.state[0]
    count = 0
    for k in range(state.gathered):
        factor = tree.factors[work.gathered[k]]
        is_new = factor.clique == NONE or factor.renewed == state.now
        if is_new or _any_moves(tree, members(tree, factor), False):
            work.checked[count] = work.gathered[k]
            count += 1
            if factor.linearized < state.first_pass:
                factor.linearized = state.now
                work.linearized[state.linearized] = work.gathered[k]
                state.linearized += 1
    layout.linearize(tree, tree.groups, window(work.checked, 0, count))
    for k in range(count):
        if not math.isfinite(layout.cost_in(tree.groups, tree.factors[work.checked[k]])):
            state.status = layout.NOT_FINITE
            work.checked[state.checked] = work.checked[k]
            state.checked += 1
    return bool(state.checked == 0)
