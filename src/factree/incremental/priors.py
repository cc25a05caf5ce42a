"""Makes marginal priors, and evaluates them."""

from typing import Any

from factree.incremental import arena, layout
from factree.incremental.elimination import make_room
from factree.incremental.layout import Tree, Work, front_at, separator, triangle_entry
from factree.linear import small
from factree.runtime.arrays import NONE, Floats
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import tail, wide, window


@subroutine
def copy_of(tree: Tree, work: Work, source: Any) -> int:
    """A new prior with another clique's separator, diagonal and probe; NONE if there is no room."""
    index = arena.new_clique(tree, work.fresh, (0, wide(source.separator_count), 0, 0))
    if index == NONE:
        return NONE
    prior = tree.cliques[index]
    for k in range(source.separator_count):
        separator(tree, prior)[k] = separator(tree, source)[k]
    if not make_room(tree, work, prior):
        return NONE
    prior.redundancy = source.redundancy
    diagonal = layout.diagonal_at(source) + source.pivot_count
    layout.copy(tree.reals, diagonal, layout.diagonal_at(prior), prior.row_count)
    probe = layout.probe_at(source) + source.pivot_count
    layout.copy(tree.reals, probe, layout.probe_at(prior), prior.row_count)
    return index


@inline
def origins_of(tree: Tree, prior: Any) -> Floats:
    """For each variable: whether its steps were along the world's axes, and then its value."""
    start = layout.source_at(prior) + layout.update_size(prior)
    return window(tree.reals, start, prior.origin_size)


@inline
def sums_steps(family: Any) -> bool:
    """A manifold with no `local` cannot tell its steps from an origin, so they are summed."""
    return not (family.chart_code or family.is_vector)


@subroutine
def take_as_source(tree: Tree, prior: Any) -> None:
    """Make a prior's update, at the present linearisation points, its source."""
    layout.copy(tree.reals, prior.numbers, layout.source_at(prior), layout.update_size(prior))
    prior.source_is_root_form = prior.is_root_form
    origins = origins_of(tree, prior)
    for k in range(prior.separator_count):
        variable = tree.variables[separator(tree, prior)[k]]
        family = tree.families[variable.family]
        origins[0] = family.is_in_world_axes
        for at in range(variable.size):
            origins[1 + at] = 0.0 if sums_steps(family) else tree.numbers[variable.block + at]
        origins = tail(origins, 1 + variable.size)


@subroutine
def prior_from(tree: Tree, work: Work, clique: Any) -> int:
    """The prior that a clique leaves if its frontal variables go; NONE if there is no room."""
    index = copy_of(tree, work, clique)
    if index != NONE:
        prior = tree.cliques[index]
        prior.is_root_form = clique.is_root_form
        layout.copy(tree.reals, front_at(clique).update, prior.numbers, layout.update_size(prior))
        take_as_source(tree, prior)
    return index


@subroutine
def _gather_steps(tree: Tree, prior: Any, steps: Floats) -> None:
    """The applied steps of its variables, and then 1."""
    row = 0
    for k in range(prior.separator_count):
        variable = tree.variables[separator(tree, prior)[k]]
        applied = tail(tree.numbers, layout.applied_at(variable))
        small.assign(window(steps, row, variable.dim), applied)
        row += variable.dim
    steps[row] = 1.0


@subroutine
def _times_steps(tree: Tree, prior: Any, steps: Floats, row: int) -> float:
    """One row of H or R, times the steps."""
    size = wide(prior.row_count)
    total = 0.0
    for column in range(row if prior.is_root_form else 0, size):
        at = triangle_entry(prior.is_root_form, size, max(row, column), min(row, column))
        total += tree.reals[front_at(prior).update + at] * steps[column]
    return total


@subroutine
def prior_cost(tree: Tree, work: Work, prior: Any) -> float:
    """At the applied steps."""
    _gather_steps(tree, prior, work.front)
    total = 0.0
    for row in range(prior.row_count):
        product = _times_steps(tree, prior, work.front, row)
        total += product * (product if prior.is_root_form else work.front[row])
    return total / 2


@subroutine
def add_own_model(
    tree: Tree, work: Work, prior: Any, index: int, hessian: Floats, gradient: Floats
) -> None:
    """Add the Hessian and gradient of a prior, or any update, for one of its variables, at the
    applied steps."""
    size = wide(prior.row_count)
    dim = len(gradient)
    first = 0
    for k in range(prior.separator_count):
        if separator(tree, prior)[k] == index:
            break
        first += tree.variables[separator(tree, prior)[k]].dim
    update = tail(tree.reals, front_at(prior).update)
    _gather_steps(tree, prior, work.front)
    for row in range(0 if prior.is_root_form else first, first + dim):
        product = _times_steps(tree, prior, work.front, row)
        if not prior.is_root_form:
            gradient[row - first] += product
            for column in range(first, first + dim):
                entry = update[triangle_entry(0, size, max(row, column), min(row, column))]
                hessian[(row - first) * dim + column - first] += entry
            continue
        for i in range(max(row - first, 0), dim):
            entry = update[triangle_entry(1, size, first + i, row)]
            gradient[i] += entry * product
            for j in range(max(row - first, 0), dim):
                hessian[i * dim + j] += entry * update[triangle_entry(1, size, first + j, row)]
