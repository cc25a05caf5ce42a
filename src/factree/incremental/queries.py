"""Kernels that read a smoother's tree and change nothing that an update depends on."""

from typing import Any

from factree.elimination.graph import NONE, Indices
from factree.incremental import state
from factree.incremental.cliques import prior_after_step, record_of, update_entry
from factree.incremental.state import (
    Tree,
    Work,
    children,
    factors_at,
    frontals,
    members,
    separator,
    step_of,
)
from factree.jit.host import LANES
from factree.jit.kernel import direct, inline, kernel
from factree.jit.spans import spans, tail
from factree.linear import front as dense
from factree.linear.front import Floats, Front, strips
from factree.linear.records import record_entry


@direct
@kernel
def estimate(variables: Any, families: Any, numbers: Floats, listed: Indices) -> None:
    """Fill in the estimates of some variables. One that waits, or has no step, is at its point."""
    variables, families, numbers, listed = spans((variables, families, numbers, listed))
    for k in range(len(listed)):
        variable, moves = variables[listed[k]], False
        for at in range(variable.dim):
            moves |= numbers[step_of(variable) + at] != 0
        family = families[variable.family]
        if moves and not numbers[variable.block + state.IS_WAITING]:
            state.enlist(family, variable.block)
            if family.count == state.LEAST_CAPACITY:
                state.run_enlisted(families)
        else:
            for at in range(variable.size):
                numbers[state.estimate_of(variable) + at] = numbers[variable.block + at]
    state.run_enlisted(families)


@direct
@kernel
def name_touched(variables: Any, labels: Any, touched: Indices, since: int, rows: Any) -> None:
    """A row for each: its two labels, and whether it was relinearised since a pass."""
    variables, labels, touched, rows = spans((variables, labels, touched, rows))
    for k in range(len(rows) // 3):
        rows[3 * k], rows[3 * k + 1] = labels[2 * touched[k]], labels[2 * touched[k] + 1]
        rows[3 * k + 2] = variables[touched[k]].relinearized >= since


@kernel
def list_trees(t: Tree, stack: Indices, count: int, found: Indices) -> int:
    """Put the trees of the roots on a stack at the end of `found`. Returns where they start."""
    t, stack, found = spans((t, stack, found))
    start = len(found)
    while count:
        count, start = count - 1, start - 1
        found[start] = stack[count]
        below = children(t, t.cliques[found[start]])
        for k in range(len(below)):
            stack[count], count = below[k], count + 1
    return start


@kernel
def list_path(t: Tree, w: Work, listed: Indices) -> tuple[int, int]:
    """Put the cliques from some variables up to their roots at the end of `top`, children first.

    Returns where they start, and the count of their pivots.
    """
    t, w, listed = spans((t, w, listed))
    c, start, pivots = t.counters[0], len(w.top), 0
    c.now += 1
    for k in range(len(listed)):
        index, length = t.variables[listed[k]].clique, 0
        while index != NONE and t.cliques[index].marked != c.now:
            t.cliques[index].marked, w.orphans[length], length = c.now, index, length + 1
            pivots, index = pivots + t.cliques[index].pivot_count, t.cliques[index].parent
        start -= length
        for at in range(length):
            w.top[start + at] = w.orphans[at]
    return start, pivots


@kernel
def solve_on_path(
    t: Tree, w: Work, start: int, unknowns: Indices, y: Floats, out: Floats, diagonal: Floats
) -> bool:
    """Each row of `out` becomes a column of L^-1, on the path's pivots; `diagonal` gets H's.

    Unknowns are places in `numbers`. `y` is zero, and has room for the tallest front after those.
    Returns whether a result depends on a pivot that had to be held.
    """
    t, w, unknowns, y, out, diagonal = spans((t, w, unknowns, y, out, diagonal))
    at, pivots, is_weak = 0, len(t.numbers), False
    for side in range(len(unknowns)):
        y[unknowns[side]] = 1.0
        for place in range(start, len(w.top)):
            clique, row = t.cliques[w.top[place]], 0
            own, front = frontals(t, clique), state.front_at(clique)
            for k in range(len(own)):
                first = step_of(t.variables[own[k]])
                for unknown in range(first, first + t.variables[own[k]].dim):
                    if unknown == unknowns[side]:
                        diagonal[side] = t.reals[state.diagonal_at(clique) + row]
                    is_held = t.reals[dense.row_start(front, row, 0) + row * LANES] == 0
                    variable = t.variables[own[k]]
                    is_free = t.numbers[state.shifts_of(variable) + unknown - first] == 0
                    is_weak |= (
                        is_held and is_free and not t.numbers[variable.block + state.IS_WAITING]
                    )
                    y[pivots + row], y[unknown], row = y[unknown], 0.0, row + 1
            shifted = Front(front.pivot_count, front.row_count, pivots, front.panel, front.update)
            dense.substitute_forward(t.reals, shifted, t.ints, clique.rows, y, w.work)
            for k in range(row):
                out[at], at = y[pivots + k], at + 1
    return is_weak


@inline
def _add_factor_block(t: Tree, factor: Any, index: int, block: Floats) -> None:
    own, record, run = members(t, factor), record_of(t, factor), t.shapes.runs[factor.group]
    column, dim, width = 0, t.variables[index].dim, run.record_size // max(run.height, 1)
    for slot in range(len(own)):
        for i in range(dim if own[slot] == index else 0):
            for j in range(i + 1):
                total = 0.0 if run.height else record[record_entry(column + i, column + j)]
                for line in range(run.height):
                    total += record[line * width + column + i] * record[line * width + column + j]
                block[i * dim + j] += total
        column += t.variables[own[slot]].dim


@inline
def _add_prior_block(t: Tree, prior: Any, first: int, dim: int, block: Floats) -> None:
    front = state.front_at(prior)
    for i in range(first, first + dim):
        for j in range(first, i + 1):
            total = 0.0 if t.use_qr else t.reals[update_entry(t, front, i, j)]
            for line in range(j + 1 if t.use_qr else 0):
                total += (
                    t.reals[update_entry(t, front, i, line)]
                    * t.reals[update_entry(t, front, j, line)]
                )
            block[(i - first) * dim + j - first] += total


@kernel
def own_information(t: Tree, w: Work, index: int, block: Floats) -> None:
    """Add the lower triangle of a variable's diagonal block of H, from the cliques that have it."""
    t, w, block = spans((t, w, block))
    w.top[0], count = t.variables[index].clique, 1
    while count:
        count -= 1
        clique = t.cliques[w.top[count]]
        for k in range(clique.factor_count):
            factor = t.factors[factors_at(t, clique)[k]]
            # An undone update may have used its record.
            state.enlist(t.groups[factor.group], factor.row)
            state.run_enlisted(t.groups)
            _add_factor_block(t, factor, index, block)
        for k in range(clique.child_count):
            child, row = t.cliques[children(t, clique)[k]], 0
            for at in range(child.separator_count):
                if separator(t, child)[at] == index and child.frontal_count:
                    w.top[count], count = children(t, clique)[k], count + 1
                elif separator(t, child)[at] == index:
                    _add_prior_block(t, child, row, t.variables[index].dim, block)
                row += t.variables[separator(t, child)[at]].dim


@kernel
def prior_cost(t: Tree, w: Work, priors: Indices) -> float:
    """Of the listed priors, at the variables' steps."""
    t, w, priors = spans((t, w, priors))
    total = 0.0
    for k in range(len(priors)):
        prior, row = t.cliques[priors[k]], 0
        for at in range(prior.separator_count):
            variable = t.variables[separator(t, prior)[at]]
            for unknown in range(step_of(variable), step_of(variable) + variable.dim):
                moves = 1 - t.numbers[variable.block + state.IS_WAITING]
                w.work[row], row = t.numbers[unknown] * moves, row + 1
        sides = tail(w.work, row)
        prior_after_step(t, prior, w.work, sides)
        for at in range(row + 1 if t.use_qr else 0):
            total += sides[at] ** 2
        total += 0.0 if t.use_qr else sides[row]
    return total / 2


@kernel
def times_information(t: Tree, w: Work, listed: Indices, x: Floats, product: Floats) -> None:
    """Add R' R x over the listed cliques. Both vectors are indexed as `numbers` is."""
    t, w, listed, x, product = spans((t, w, listed, x, product))
    for k in range(len(listed)):
        clique, count = t.cliques[listed[k]], 0
        front, own = state.front_at(clique), frontals(t, clique)
        for at in range(len(own)):
            for component in range(t.variables[own[at]].dim):
                w.targets[count], count = step_of(t.variables[own[at]]) + component, count + 1
        for at in range(front.row_count - 1):
            w.targets[count + at] = t.ints[clique.rows + at]
        for pivot in range(count):
            total, size = 0.0, count + front.row_count - 1
            for row in range(pivot, size):
                padded = row if row < count else row - count + strips(count) * LANES
                entry = t.reals[dense.row_start(front, padded, 0) + pivot * LANES]
                w.work[row] = 1 / entry if row == pivot and entry else entry
                total += w.work[row] * x[w.targets[row]]
            for row in range(pivot, size):
                product[w.targets[row]] += w.work[row] * total


@kernel
def copy_prior(t: Tree, index: int, triangle: Floats, into_tree: bool) -> None:
    """Between a prior and its lower triangle by rows followed by its diagonal of H."""
    t, triangle = spans((t, triangle))
    prior, at = t.cliques[index], 0
    for row in range(prior.row_count + 1):
        for column in range(min(row + 1, prior.row_count)):
            place = state.diagonal_at(prior) + column
            if row < prior.row_count:
                place = update_entry(t, state.front_at(prior), row, column)
            if into_tree:
                t.reals[place] = triangle[at]
            else:
                triangle[at] = t.reals[place]
            at += 1


@kernel
def journal_steps(t: Tree, w: Work, listed: Indices) -> None:
    t, w, listed = spans((t, w, listed))
    for k in range(len(listed)):
        variable = t.variables[listed[k]]
        state.remember(t, w.journal, step_of(variable), state.seen_step_of(variable))
