"""Finds the directions of some variables that their factors do not measure, with all else held.

Each row of the Jacobian is scaled to unit length first, so that only geometry decides: a loose
measurement counts as much as a tight one.
"""

import math
from typing import Any

from factree.incremental import layout
from factree.incremental.layout import IS_WAITING, UNMEASURED, Tree, Work, holds_at, members
from factree.linear import small
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.spans import tail, window

_LEAST_PIVOT = 1e-10  # rays that meet at under 1e-5 radians are parallel
_ROUNDED_COLUMN = 1e-30  # of the variable's largest squared column
ROUNDED_ROW = 1e-28  # its squares, over the diagonal of H


@inline
def _gather_row(tree: Tree, factor: Any, line: int, row: Floats) -> None:
    """One row of a Jacobian, on the variables that are marked."""
    own = members(tree, factor)
    jacobian = layout.jacobian_in(tree, tree.groups, factor)
    entries = tail(jacobian, line * layout.width_of(tree, factor))
    small.fill(row, 0.0)
    for slot in range(len(own)):
        variable = tree.variables[own[slot]]
        if variable.mark == tree.state[0].marks:
            small.add_multiple(window(row, variable.row, variable.dim), 1.0, entries)
        entries = tail(entries, variable.dim)


@inline
def _invert_norms(tree: Tree, variable: Any, squares: Floats) -> None:
    """Held columns, and those that are only rounding, get zero."""
    largest = 0.0
    for k in range(variable.dim):
        largest = max(largest, squares[k])
    for k in range(variable.dim):
        counts = squares[k] > _ROUNDED_COLUMN * largest and not tree.numbers[holds_at(variable) + k]
        squares[k] = 1 / math.sqrt(squares[k]) if counts else 0.0


@subroutine
def _fill_gram(tree: Tree, variables: Indices, factors: Indices, size: int, dense: Floats) -> None:
    gram = window(dense, 0, size * size)
    scales = window(dense, size * size, size)
    row = window(dense, size * (size + 1), size)
    small.fill(window(dense, 0, size * (size + 1)), 0.0)
    for is_scaled in range(2):
        for k in range(len(factors)):
            factor = tree.factors[factors[k]]
            for line in range(layout.height_of(tree, factor)):
                _gather_row(tree, factor, line, row)
                for column in range(size):
                    if is_scaled:
                        row[column] *= scales[column]
                    else:
                        scales[column] += row[column] ** 2
                square = small.inner(row, row)
                for column in range(size if is_scaled and square > ROUNDED_ROW else 0):
                    small.add_multiple(window(gram, column * size, size), row[column] / square, row)
        for k in range(0 if is_scaled else len(variables)):
            variable = tree.variables[variables[k]]
            _invert_norms(tree, variable, tail(scales, variable.row))


@inline
def _eliminate_measured(gram: Floats, size: int) -> None:
    """By Cholesky with full pivoting. The diagonal becomes -inf at each pivot that is taken."""
    for _ in range(size):
        best = 0
        for k in range(1, size):
            best = k if gram[k * (size + 1)] > gram[best * (size + 1)] else best
        pivot = gram[best * (size + 1)]
        if not pivot > _LEAST_PIVOT:
            return
        for k in range(size):
            if k != best and gram[k * (size + 1)] != -math.inf:
                scale = -gram[k * size + best] / pivot
                small.add_multiple(window(gram, k * size, size), scale, tail(gram, best * size))
        gram[best * (size + 1)] = -math.inf


@subroutine
def _count_unmeasured(
    tree: Tree, work: Work, variables: Indices, factors: Indices, hold_them: int
) -> int:
    """NONE if there is no room."""
    tree.state[0].marks += 1
    size = count = 0
    for k in range(len(variables)):
        variable = tree.variables[variables[k]]
        variable.mark = tree.state[0].marks
        variable.row = size
        size += variable.dim
    if not layout.has_dense_room(tree, work, size * (size + 2)):
        return NONE
    _fill_gram(tree, variables, factors, size, work.dense)
    _eliminate_measured(work.dense, size)
    for k in range(len(variables)):
        variable = tree.variables[variables[k]]
        for component in range(variable.dim):
            hold = holds_at(variable) + component
            is_measured = work.dense[(variable.row + component) * (size + 1)] == -math.inf
            if not is_measured and not tree.numbers[hold]:
                count += 1
                tree.numbers[hold] = UNMEASURED if hold_them else 0.0
    return count


@inline
def _list_factors_of_tested(tree: Tree, work: Work, is_filling: int) -> None:
    """Count each one's factors in `local`, or else list them in the pool, back from there."""
    state = tree.state[0]
    for k in range(state.gathered):
        own = members(tree, tree.factors[work.gathered[k]])
        for slot in range(len(own)):
            variable = tree.variables[own[slot]]
            if variable.rank_tested == state.now:
                variable.local += -1 if is_filling else 1
                if is_filling:
                    work.pool[variable.local] = work.gathered[k]


@subroutine
def hold_unmeasured(tree: Tree, work: Work, tested: Indices) -> bool:
    """Let each of these variables wait if its own factors, which must all be in the top, do not
    determine it. One that a marginal prior has never does. False if there is no room."""
    state = tree.state[0]
    for k in range(len(tested)):
        tree.variables[tested[k]].local = 0
    _list_factors_of_tested(tree, work, 0)
    end = 0
    for k in range(len(tested)):
        end += tree.variables[tested[k]].local
        tree.variables[tested[k]].local = end
    if end > len(work.pool):
        state.status = layout.NEEDS_POOL
        state.needed = end
        return False
    _list_factors_of_tested(tree, work, 1)
    for k in range(len(tested) - 1, -1, -1):
        variable = tree.variables[tested[k]]
        layout.remember(tree, work.journal, variable)
        for hold in range(holds_at(variable), holds_at(variable) + variable.dim):
            tree.numbers[hold] = max(tree.numbers[hold], 0.0)
        count = 0
        if variable.in_prior != state.now:
            factors = window(work.pool, variable.local, end - variable.local)
            count = _count_unmeasured(tree, work, window(tested, k, 1), factors, 1)
        if count == NONE:
            return False
        tree.numbers[variable.block + IS_WAITING] = count > 0
        end = variable.local
    return True


@kernel
def count_unmeasured(tree: Tree, work: Work, variables: Indices, factors: Indices) -> int:
    """Of the directions in which these variables can move together; NONE if there is no room."""
    return _count_unmeasured(tree, work, variables, factors, 0)
