"""Bounds, by an active set. A number that a step takes past its bound is held there, and is
released once the gradient pulls it back inside."""

from typing import Any

from factree.incremental import layout, priors
from factree.incremental.layout import AT_BOUND, Tree, Work, holds_at, lower_at, members
from factree.incremental.model_check import mark_due
from factree.incremental.neighborhood import predicted_residual
from factree.linear import small
from factree.runtime.arrays import NONE, Floats
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.spans import window

_LEAST_PULL = 1e-8  # in standard deviations


@inline
def _hold_strays(tree: Tree, work: Work, index: int) -> int:
    variable = tree.variables[index]
    count = 0
    for k in range(0 if layout.is_waiting(tree, variable) else variable.dim):
        reached = tree.numbers[variable.block + k] + tree.numbers[layout.step_at(variable) + k]
        lower = tree.numbers[lower_at(variable) + k]
        upper = tree.numbers[lower_at(variable) + variable.dim + k]
        if not (lower <= reached <= upper or tree.numbers[holds_at(variable) + k]):
            tree.numbers[holds_at(variable) + k] = AT_BOUND
            mark_due(tree, work, index)
            count += 1
    return count


@subroutine
def _fill_gradient(tree: Tree, work: Work, index: int, gradient: Floats, spare: Floats) -> None:
    """Of the linear system at its solution, from the factors and children of its clique."""
    clique = tree.cliques[tree.variables[index].clique]
    small.fill(gradient, 0.0)
    for k in range(clique.factor_count):
        factor = tree.factors[layout.factors_at(tree, clique)[k]]
        jacobian = layout.jacobian_in(tree, tree.groups, factor)
        at = 0
        for line in range(layout.height_of(tree, factor)):
            residual = predicted_residual(tree, factor, line)
            for slot in range(len(members(tree, factor))):
                if members(tree, factor)[slot] == index:
                    small.add_multiple(gradient, residual, window(jacobian, at, len(gradient)))
                at += tree.variables[members(tree, factor)[slot]].dim
            at += 1
    for k in range(clique.child_count):
        child = tree.cliques[layout.children(tree, clique)[k]]
        if layout.contains(layout.separator(tree, child), index):
            priors.add_own_model(tree, work, child, index, spare, gradient)


@inline
def _inward_pull(tree: Tree, variable: Any, k: int, gradient: Floats) -> float:
    lower = tree.numbers[lower_at(variable) + k]
    upper = tree.numbers[lower_at(variable) + variable.dim + k]
    information = tree.numbers[layout.information_at(variable) + k]
    if tree.numbers[holds_at(variable) + k] != AT_BOUND or lower == upper or information == 0:
        return 0.0
    sign = -1.0 if tree.numbers[variable.block + k] == lower else 1.0
    pull: float = sign * gradient[k] / information**0.5
    return pull


@inline
def _has_active_bound(tree: Tree, variable: Any) -> bool:
    found = False
    for k in range(variable.dim):
        found |= tree.numbers[holds_at(variable) + k] == AT_BOUND
    return found


@kernel
def exchange_bounds(tree: Tree, work: Work, releases_one: bool) -> int:
    """Hold what the last pass took out of bounds, or else release all or the most pulled of what
    it pulls back. Returns the count of changes. Releasing one at a time cannot cycle."""
    count = 0
    visited = window(work.visited_variables, 0, tree.state[0].visited_variables)
    for k in range(len(visited)):
        if tree.families[tree.variables[visited[k]].family].is_bounded:
            count += _hold_strays(tree, work, visited[k])
    strongest = _LEAST_PULL
    chosen = place = NONE
    for k in range(0 if count else len(visited)):
        variable = tree.variables[visited[k]]
        if not _has_active_bound(tree, variable):
            continue
        gradient = window(work.dense, 0, variable.dim)
        spare = window(work.dense, variable.dim, variable.dim**2)
        _fill_gradient(tree, work, visited[k], gradient, spare)
        for component in range(variable.dim):
            pull = _inward_pull(tree, variable, component, gradient)
            if pull > strongest and releases_one:
                strongest = pull
                chosen = k
                place = holds_at(variable) + component
            elif pull > strongest:
                tree.numbers[holds_at(variable) + component] = 0.0
                mark_due(tree, work, visited[k])
                count += 1
    if chosen != NONE:
        tree.numbers[place] = 0.0
        mark_due(tree, work, visited[chosen])
        count += 1
    return count
