"""Kernels that weigh a step by the cost of the factors that it touches, and shorten it."""

from typing import Any

from factree.incremental import layout, model_check, priors
from factree.incremental.elimination import inverse_pivot
from factree.incremental.layout import Tree, Work, previous_at, propagated_at
from factree.incremental.model_check import Tolerances, check_steps
from factree.linear import small
from factree.linear.front import row_start, strips
from factree.runtime.arrays import Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.spans import tail, window

# Which steps are assessed. Each is also what the check then marks as due.
BEFORE = model_check.NOTHING
AS_LEFT = model_check.ALL_BUT_WILD
ANEW = model_check.ALL


@subroutine
def _swap_with_previous(tree: Tree, work: Work) -> None:
    for k in range(tree.state[0].visited_variables):
        variable = tree.variables[work.visited_variables[k]]
        for component in range(variable.dim):
            applied = layout.applied_at(variable) + component
            kept = tree.numbers[applied]
            tree.numbers[applied] = tree.numbers[previous_at(variable) + component]
            tree.numbers[previous_at(variable) + component] = kept


@inline
def _gather_changes(tree: Tree, variables: Indices, full: Floats, damped: Floats) -> int:
    """Of the steps in this pass: all that the linear system asks for, and what is taken of it."""
    row = 0
    for k in range(len(variables)):
        variable = tree.variables[variables[k]]
        for component in range(variable.dim):
            previous = tree.numbers[previous_at(variable) + component]
            full[row] = tree.numbers[layout.step_at(variable) + component] - previous
            damped[row] = tree.numbers[propagated_at(variable) + component] - previous
            row += 1
    return row


@inline
def _damp_clique(tree: Tree, work: Work, clique: Any, damping: float) -> None:
    front = layout.front_at(clique)
    full = work.front
    damped = tail(work.front, front.pivot_count + front.row_count)
    variables = window(tree.ints, clique.lists, clique.frontal_count + clique.separator_count)
    size = _gather_changes(tree, variables, full, damped)
    padding = strips(front.pivot_count) * LANES - front.pivot_count
    for pivot in range(front.pivot_count - 1, -1, -1):
        inverse = inverse_pivot(tree, front, pivot)
        full_pull = damped_pull = 0.0
        for row in range(pivot + 1, size):
            start = row_start(front, row if row < front.pivot_count else row + padding, 0)
            full_pull += tree.reals[start + pivot * LANES] * full[row] * inverse
            damped_pull += tree.reals[start + pivot * LANES] * damped[row] * inverse
        weakness = tree.reals[layout.diagonal_at(clique) + pivot] * inverse**2
        own_part = (full[pivot] + full_pull) / (1 + damping * weakness)
        damped[pivot] = own_part - damped_pull if inverse else 0.0
    row = 0
    for k in range(clique.frontal_count):
        variable = tree.variables[variables[k]]
        for component in range(variable.dim):
            step = tree.numbers[previous_at(variable) + component] + damped[row + component]
            tree.numbers[propagated_at(variable) + component] = step
            if not layout.is_waiting(tree, variable):
                tree.numbers[layout.applied_at(variable) + component] = step
        row += variable.dim


@kernel
def damp_steps(tree: Tree, work: Work, damping: float) -> None:
    """Substitute back again, with each pivot's own part of the step shrunk as Levenberg and
    Marquardt's damping would. Weak directions go first, and the rest still follow their parents."""
    for k in range(tree.state[0].visited):
        _damp_clique(tree, work, tree.cliques[work.visited[k]], damping)


@kernel
def greatest_weakness(tree: Tree, work: Work) -> float:
    """The largest ratio of a diagonal entry to its pivot: damping far under its inverse is idle."""
    greatest = 1.0
    for k in range(tree.state[0].visited):
        clique = tree.cliques[work.visited[k]]
        for pivot in range(clique.pivot_count):
            inverse = inverse_pivot(tree, layout.front_at(clique), pivot)
            greatest = max(greatest, tree.reals[layout.diagonal_at(clique) + pivot] * inverse**2)
    return greatest


@inline
def _cost_of_priors(tree: Tree, work: Work) -> float:
    cost = 0.0
    for k in range(tree.state[0].visited):
        below = layout.children(tree, tree.cliques[work.visited[k]])
        for at in range(len(below)):
            if layout.is_prior(tree.cliques[below[at]]):
                cost += priors.prior_cost(tree, work, tree.cliques[below[at]])
    return cost


@inline
def _list_visited_factors(tree: Tree, work: Work) -> None:
    state = tree.state[0]
    state.checked = 0
    for k in range(state.visited):
        factors = layout.factors_at(tree, tree.cliques[work.visited[k]])
        small.assign(window(work.checked, state.checked, len(factors)), factors)
        state.checked += len(factors)


@kernel
def assess(tree: Tree, work: Work, tolerances: Tolerances, check: int) -> float:
    """The cost of what the last pass touched: as it left it, before its steps, or checked anew."""
    if check == BEFORE:
        _swap_with_previous(tree, work)
    if check == AS_LEFT:
        _list_visited_factors(tree, work)
    check_steps(tree, work, tolerances, check)
    cost: float = tree.state[0].checked_cost + _cost_of_priors(tree, work)
    if check == BEFORE:
        _swap_with_previous(tree, work)
        visited = window(work.visited_variables, 0, tree.state[0].visited_variables)
        layout.update_estimates(tree, visited)
    return cost
