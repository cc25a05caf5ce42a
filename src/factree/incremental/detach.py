"""The first half of a pass: find the top of the tree that must be redone, and linearise it."""

import math
from typing import Any

from factree.elimination.graph import NONE, Indices
from factree.incremental import state
from factree.incremental.cliques import as_prior, prior_after_step, update_entry
from factree.incremental.state import (
    IS_DUE,
    IS_WAITING,
    Tree,
    Work,
    children,
    factors_at,
    frontals,
    members,
    separator,
    step_of,
)
from factree.jit.kernel import inline, subroutine
from factree.jit.memory import doubles_at
from factree.jit.spans import tail

# Events are pairs of one of these and a variable or factor.
CREATE, MOVE, PLACE, TOUCH, LEAVE, ADD, REMOVE = range(7)


@subroutine
def _mark(t: Tree, top: Indices, index: int) -> None:
    c = t.counters[0]
    while index != NONE and t.cliques[index].marked != c.now:
        t.cliques[index].marked, top[c.top], c.top = c.now, index, c.top + 1
        index = t.cliques[index].parent


@subroutine
def take_events(t: Tree, w: Work, events: Indices) -> bool:
    """Mark what the events touch, but for those that leave. Returns whether any variable moves."""
    c, reaches_down = t.counters[0], False
    for at in range(0, len(events), 2):
        kind, index = events[at], events[at + 1]
        if kind == ADD:
            own = members(t, t.factors[index])
            for k in range(len(own)):
                t.variables[own[k]].observed = c.now
                _mark(t, w.top, t.variables[own[k]].clique)
            w.gathered[c.gathered], c.gathered = index, c.gathered + 1
        elif kind == REMOVE:
            t.factors[index].removed = c.now
            _mark(t, w.top, t.factors[index].clique)
        elif kind != LEAVE:
            variable = t.variables[index]
            if kind == CREATE:
                variable.clique = NONE
                variable.created, w.locals[c.locals], c.locals = c.now, index, c.locals + 1
            _mark(t, w.top, variable.clique)
            if kind in (MOVE, PLACE):
                variable.moved = c.now
            if kind == PLACE:
                variable.changed = c.now  # its estimate is the value to move to
            reaches_down |= kind in (MOVE, PLACE)
    return reaches_down


@subroutine
def take_due(t: Tree, w: Work) -> None:
    c = t.counters[0]
    for k in range(c.due):
        variable = t.variables[t.due[k]]
        state.remember(t, w.journal, variable.block + IS_DUE, variable.block)
        t.numbers[variable.block + IS_DUE], variable.moved = 0.0, c.now
        _mark(t, w.top, variable.clique)
    c.due = 0


@inline
def _count_priors(t: Tree, clique: Any) -> int:
    below, count = children(t, clique), 0
    for k in range(len(below)):
        count += t.cliques[below[k]].frontal_count == 0
    return count


@inline
def _is_spent_leaf(t: Tree, index: int) -> bool:
    """Whether a clique's update is already the prior that its one variable would leave behind."""
    if index == NONE or t.cliques[index].parent == NONE:
        return False
    clique = t.cliques[index]
    is_leaf = clique.frontal_count == 1 and _count_priors(t, clique) == clique.child_count
    is_current = clique.marked != t.counters[0].now
    return bool(is_leaf and is_current and _count_priors(t, t.cliques[clique.parent]) == 0)


@subroutine
def take_leaving(t: Tree, w: Work, events: Indices) -> bool:
    """Returns whether any variable leaves. The oldest of a window mostly needs no elimination."""
    c, any_leaves = t.counters[0], False
    for at in range(0, len(events), 2):
        if events[at] != LEAVE:
            continue
        variable, any_leaves = t.variables[events[at + 1]], True
        index, variable.left = variable.clique, c.now
        if not _is_spent_leaf(t, index):
            _mark(t, w.top, index)
            continue
        leaf = t.cliques[index]
        prior = as_prior(t, w, leaf)
        if prior == NONE:
            break
        state.swap_child(t, t.cliques[leaf.parent], index, prior)
        t.cliques[prior].parent, leaf.marked = leaf.parent, -1 - prior  # which says how to undo it
        c.panel_entries -= state.entries_of(leaf)
        state.retire_leaving(t, w, index)
    return any_leaves


@inline
def _depends_on_change(t: Tree, clique: Any) -> bool:
    given, now = separator(t, clique), t.counters[0].now
    for k in range(len(given)):
        if t.variables[given[k]].moved == now or t.variables[given[k]].left == now:
            return True
    return False


@subroutine
def gather_top(t: Tree, w: Work, reaches_down: bool) -> None:
    """Extend the top to each clique with a variable that moves or leaves; list what it holds."""
    c, done = t.counters[0], 0
    while done < c.top:
        clique = t.cliques[w.top[done]]
        own, held, below = frontals(t, clique), factors_at(t, clique), children(t, clique)
        for k in range(len(own)):
            w.locals[c.locals], c.locals = own[k], c.locals + 1
        for k in range(len(held)):
            if t.factors[held[k]].removed != c.now:
                w.gathered[c.gathered], c.gathered = held[k], c.gathered + 1
        for k in range(len(below)):
            child = t.cliques[below[k]]
            if (
                reaches_down
                and child.frontal_count
                and child.marked != c.now
                and _depends_on_change(t, child)
            ):
                _mark(t, w.top, below[k])
            if child.marked != c.now:
                w.orphans[c.orphans], c.orphans = below[k], c.orphans + 1
                for at in range(child.separator_count if child.frontal_count else 0):
                    t.variables[separator(t, child)[at]].pinned = c.now
        done += 1


@inline
def _shift_prior(t: Tree, w: Work, place: int) -> bool:
    """Restate a prior about the points that its variables move to. False if there is no room."""
    c, old, row, moves = t.counters[0], t.cliques[w.orphans[place]], 0, False
    given = separator(t, old)
    for k in range(len(given)):
        variable = t.variables[given[k]]
        moves |= variable.moved == c.now
        for component in range(variable.dim):
            w.work[row] = t.numbers[step_of(variable) + component] * (variable.moved == c.now)
            row += 1
    if moves:
        index = as_prior(t, w, old)
        if index == NONE:
            return False
        sides, front = tail(w.work, row), state.front_at(t.cliques[index])
        prior_after_step(t, old, w.work, sides)
        for column in range(row + 1):
            t.reals[update_entry(t, front, row, column)] = sides[column]
        w.retired[c.retired], c.retired, w.orphans[place] = w.orphans[place], c.retired + 1, index
    return True


@subroutine
def move_points(t: Tree, w: Work, move_freely: bool) -> bool:
    """Move points of linearisation to the estimates, which is free if no orphan has them."""
    c = t.counters[0]
    for k in range(c.locals):
        variable = t.variables[w.locals[k]]
        step, is_placed = step_of(variable), variable.changed == c.now
        if move_freely and variable.pinned != c.now and variable.created != c.now:
            variable.moved = c.now
        if variable.moved == c.now:
            state.remember(t, w.journal, variable.block, state.shifts_of(variable))
            if t.numbers[variable.block + IS_WAITING] and not is_placed:
                variable.moved = 0
    for place in range(c.orphans):
        if t.cliques[w.orphans[place]].frontal_count == 0 and not _shift_prior(t, w, place):
            return False
    for k in range(c.locals):
        variable, is_still = t.variables[w.locals[k]], True
        for step in range(step_of(variable), step_of(variable) + variable.dim):
            is_still &= t.numbers[step] == 0
        if variable.changed != c.now and is_still:
            variable.moved = 0  # which also keeps the bits of a fixed one
        elif variable.changed != c.now and variable.moved == c.now:
            state.enlist(t.families[variable.family], variable.block)
    state.run_enlisted(t.families)
    for k in range(c.locals):
        variable = t.variables[w.locals[k]]
        if variable.touched < c.first_pass:
            variable.touched, w.touched[c.touched], c.touched = c.now, w.locals[k], c.touched + 1
        if variable.moved == c.now:
            c.relinearized += variable.relinearized < c.first_pass
            variable.relinearized = c.now
            for at in range(variable.size):
                t.numbers[variable.block + at] = t.numbers[state.estimate_of(variable) + at]
            for at in range(step_of(variable), state.shifts_of(variable)):
                t.numbers[at] = 0.0
    return True


@subroutine
def linearize_factors(t: Tree, listed: Indices) -> bool:
    """Fill the factors' records. If one is not finite, it is the culprit."""
    for k in range(len(listed)):
        state.enlist(t.groups[t.factors[listed[k]].group], t.factors[listed[k]].row)
    state.run_enlisted(t.groups)
    for k in range(len(listed)):
        factor = t.factors[listed[k]]
        if not math.isfinite(doubles_at(t.groups[factor.group].costs + 8 * factor.row, 1)[0]):
            t.counters[0].status, t.counters[0].culprit = state.NOT_FINITE, listed[k]
            return False
    return True
