"""The second half of a pass: make new cliques, hang the orphans on them, and substitute back."""

import math
from typing import Any, NamedTuple

from factree.elimination.graph import NONE, Indices
from factree.elimination.tree import CliqueTree
from factree.incremental import state
from factree.incremental.cliques import as_prior, compute
from factree.incremental.state import (
    IS_DUE,
    IS_WAITING,
    Tree,
    Work,
    children,
    factors_at,
    frontals,
    separator,
    step_of,
)
from factree.jit.host import LANES
from factree.jit.kernel import inline, subroutine
from factree.jit.spans import wide
from factree.linear import front as dense


class Thresholds(NamedTuple):
    relinearize: float  # on a step's components
    propagate: float  # on a step's change, in conditional standard deviations
    repeat: float  # on the step of a variable that a new factor has


@inline
def _leaves(t: Tree, w: Work, found: CliqueTree, number: int) -> bool:
    first = w.locals[found.order[found.first_frontal[number]]]
    return bool(t.variables[first].left == t.counters[0].now)


@subroutine
def _list_absorbed_priors(
    t: Tree, w: Work, found: CliqueTree, number: int, adopted: Indices
) -> int:
    """Take from a leaving clique's parent the priors that fit in its separator, so that they merge
    with its own. Otherwise priors on a variable that stays for good would pile up."""
    c, parent, count = t.counters[0], found.parent[number], 0
    for at in range(found.separators.start[number], found.separators.start[number + 1]):
        t.variables[w.locals[found.order[found.separators.items[at]]]].local = -2 - number
    for at in range(found.factors.start[parent], found.factors.start[parent + 1]):
        element = found.factors.items[at]
        if element >= c.gathered and t.cliques[w.orphans[element - c.gathered]].frontal_count == 0:
            given, fits = separator(t, t.cliques[w.orphans[element - c.gathered]]), True
            for k in range(len(given)):
                fits &= t.variables[given[k]].local == -2 - number
            if fits:
                adopted[count], count, found.factors.items[at] = (
                    w.orphans[element - c.gathered],
                    count + 1,
                    NONE,
                )
    return count


@subroutine
def _make_clique(
    t: Tree, w: Work, found: CliqueTree, number: int, made: Indices, below: Indices
) -> int:
    """`made` has what stands for each earlier clique, and `below` is scratch."""
    c, child_count, factor_count, parent = t.counters[0], 0, 0, found.parent[number]
    if _leaves(t, w, found, number) and parent != NONE and not _leaves(t, w, found, parent):
        child_count = _list_absorbed_priors(t, w, found, number, below)
    child = found.first_child[number]
    while child != NONE:
        below[child_count], child_count, child = (
            made[child],
            child_count + 1,
            found.next_sibling[child],
        )
    for at in range(found.factors.start[number], found.factors.start[number + 1]):
        element = found.factors.items[at]
        if element >= c.gathered:
            below[child_count], child_count = w.orphans[element - c.gathered], child_count + 1
        factor_count += 0 <= element < c.gathered
    first, start = wide(found.first_frontal[number]), wide(found.separators.start[number])
    sizes = found.first_frontal[number + 1] - first, found.separators.start[number + 1] - start
    index = state.new_clique(t, w.fresh, (sizes[0], sizes[1], factor_count, child_count))
    if index == NONE:
        return NONE
    clique = t.cliques[index]
    for k in range(sizes[0]):
        frontals(t, clique)[k] = w.locals[found.order[first + k]]
    for k in range(sizes[1]):
        separator(t, clique)[k] = w.locals[found.order[found.separators.items[start + k]]]
    for k in range(factor_count):  # they come before the orphans
        factors_at(t, clique)[k] = w.gathered[found.factors.items[found.factors.start[number] + k]]
    for k in range(child_count):
        children(t, clique)[k] = below[k]
    return index if compute(t, w, index) else NONE


@subroutine
def make_cliques(t: Tree, w: Work, found: CliqueTree) -> bool:
    """Afterwards `top` lists the new roots. False if there is no room."""
    c = t.counters[0]
    for k in range(c.top):
        old = t.cliques[w.top[k]]
        w.retired[c.retired], c.retired = w.top[k], c.retired + 1
        c.panel_entries -= state.entries_of(old)
        if old.born >= c.first_pass:  # nothing will roll back to it
            state.release_numbers(t, old)
    made, c.top = found.position, 0
    for number in range(len(found.parent)):
        made[number] = index = _make_clique(t, w, found, number, made, w.top)
        if index == NONE:
            return False
        clique, parent = t.cliques[index], found.parent[number]
        if not _leaves(t, w, found, number):
            state.link(t, index)
            c.panel_entries += state.entries_of(clique)
            continue
        state.retire_leaving(t, w, index)
        if parent != NONE and not _leaves(t, w, found, parent):
            made[number] = as_prior(t, w, clique)
            if made[number] == NONE:
                return False
    for number in range(len(found.parent)):
        if found.parent[number] == NONE and not _leaves(t, w, found, number):
            w.top[c.top], c.top = made[number], c.top + 1
    return True


@inline
def _note_weak_pivots(t: Tree, w: Work, clique: Any, index: int, row: int) -> None:
    """A variable with a pivot that had to be held waits, unless the caller finds another cause."""
    c, variable, front, is_weak = t.counters[0], t.variables[index], state.front_at(clique), False
    for k in range(variable.dim):
        is_held = t.reals[dense.row_start(front, row + k, 0) + (row + k) * LANES] == 0
        is_weak |= is_held and t.numbers[state.shifts_of(variable) + k] == 0
    is_news = not t.numbers[variable.block + IS_WAITING] or variable.observed == c.now
    if is_weak and is_news and variable.weakened < c.first_pass:
        variable.weakened, w.weak[c.weak], c.weak = c.now, index, c.weak + 1
    t.numbers[variable.block + IS_WAITING] = is_weak


@inline
def _take_steps(t: Tree, w: Work, clique: Any, thresholds: Thresholds) -> None:
    c, own, row, diagonal = t.counters[0], frontals(t, clique), 0, state.diagonal_at(clique)
    for k in range(len(own)):
        variable = t.variables[own[k]]
        step, seen, largest, change = step_of(variable), state.seen_step_of(variable), 0.0, 0.0
        state.remember(t, w.journal, variable.block + IS_WAITING, state.shifts_of(variable))
        if clique.born == c.now:
            _note_weak_pivots(t, w, clique, own[k], row)
        for at in range(variable.dim):
            t.numbers[step + at] = value = w.work[row + at]
            largest = max(largest, abs(value))
            change += (value - t.numbers[seen + at]) ** 2 * t.reals[diagonal + row + at]
        if not math.isfinite(change):
            c.status, c.culprit = state.STEP_NOT_FINITE, own[k]
        variable.changed = 0
        if change > thresholds.propagate**2 or thresholds.propagate == 0:
            variable.changed = c.now
            for at in range(variable.dim):
                t.numbers[seen + at] = t.numbers[step + at]
        if not t.numbers[variable.block + IS_WAITING]:
            c.is_unsettled |= largest > thresholds.repeat and (
                variable.observed >= c.first_pass or thresholds.relinearize == 0
            )
            if largest > thresholds.relinearize and not t.numbers[variable.block + IS_DUE]:
                t.numbers[variable.block + IS_DUE], t.due[c.due], c.due = 1.0, own[k], c.due + 1
        row += variable.dim


@subroutine
def substitute_back(t: Tree, w: Work, thresholds: Thresholds) -> None:
    """From the roots in `top`, down to where the steps stop changing."""
    c = t.counters[0]
    while c.top:
        c.top -= 1
        clique = t.cliques[w.top[c.top]]
        dense.substitute_back(
            t.reals, state.front_at(clique), t.ints, clique.rows, t.numbers, w.work
        )
        _take_steps(t, w, clique, thresholds)
        below = children(t, clique)
        for k in range(len(below)):
            child = t.cliques[below[k]]
            given, visit = separator(t, child), child.born == c.now
            for at in range(len(given)):
                visit = visit or t.variables[given[at]].changed == c.now
                if visit:
                    break
            if visit and child.frontal_count:
                w.top[c.top], c.top = below[k], c.top + 1
