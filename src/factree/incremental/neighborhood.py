"""One variable with its own factors and priors, as a small problem in which the others are held."""

import math
from typing import Any, NamedTuple

from factree.incremental import layout, priors
from factree.incremental.layout import Tree, Work, applied_at, holds_at, members
from factree.linear import small
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import tail, wide, window

_LEAST_SHARE = 1e-3  # of a variable's information; others hold it too tightly to move it alone


class Neighborhood(NamedTuple):
    """A variable, with its factors and marginal priors."""

    variable: int
    factors: Indices
    priors: Indices


@subroutine
def find_neighborhood(tree: Tree, work: Work, index: int) -> Neighborhood:
    """They are in its clique, and in those below that have it in their separators."""
    work.top[0] = tree.variables[index].clique
    depth = 1
    factor_count = prior_count = 0
    while depth:
        depth -= 1
        clique = tree.cliques[work.top[depth]]
        for k in range(clique.factor_count):
            slot = layout.factors_at(tree, clique)[k]
            if layout.contains(members(tree, tree.factors[slot]), index):
                work.own_factors[factor_count] = slot
                factor_count += 1
        for k in range(clique.child_count):
            child = layout.children(tree, clique)[k]
            if not layout.contains(layout.separator(tree, tree.cliques[child]), index):
                continue
            if layout.is_prior(tree.cliques[child]):
                work.orphans[prior_count] = child
                prior_count += 1
            else:
                work.top[depth] = child
                depth += 1
    return Neighborhood(
        index, window(work.own_factors, 0, factor_count), window(work.orphans, 0, prior_count)
    )


@subroutine
def landmark_of(tree: Tree, factor: Any) -> int:
    """The variable that owes the factor the largest share of its information, or NONE."""
    own = members(tree, factor)
    jacobian = layout.jacobian_in(tree, tree.groups, factor)
    width = layout.width_of(tree, factor)
    best = NONE
    best_share = _LEAST_SHARE
    for slot in range(len(own)):
        variable = tree.variables[own[slot]]
        if layout.is_waiting(tree, variable):
            return wide(own[slot])
        share = 0.0
        for k in range(variable.dim):
            information = tree.numbers[layout.information_at(variable) + k]
            if information > 0 and not tree.numbers[holds_at(variable) + k]:
                for line in range(layout.height_of(tree, factor)):
                    share += jacobian[line * width + k] ** 2 / (information * variable.dim)
        if share > best_share:
            best = own[slot]
            best_share = share
        jacobian = tail(jacobian, variable.dim)
    return wide(best)


@subroutine
def predicted_residual(tree: Tree, factor: Any, line: int) -> float:
    """One component, by the linear model at the solution of the linear system."""
    width = layout.width_of(tree, factor)
    entries = tail(layout.jacobian_in(tree, tree.groups, factor), line * width)
    residual: float = entries[width - 1]
    for slot in range(len(members(tree, factor))):
        variable = tree.variables[members(tree, factor)[slot]]
        step = window(tree.numbers, layout.step_at(variable), variable.dim)
        residual += small.inner(step, entries)
        entries = tail(entries, variable.dim)
    return residual


@subroutine
def add_factor_models(
    tree: Tree, groups: Any, own: Neighborhood, hessian: Floats, gradient: Floats, row: Floats
) -> None:
    dim = len(gradient)
    for k in range(len(own.factors)):
        factor = tree.factors[own.factors[k]]
        variables = members(tree, factor)
        entries = layout.jacobian_in(tree, groups, factor)
        for _ in range(layout.height_of(tree, factor)):
            small.fill(row, 0.0)
            for slot in range(len(variables)):
                if variables[slot] == own.variable:
                    small.add_multiple(row, 1.0, entries)
                entries = tail(entries, tree.variables[variables[slot]].dim)
            small.add_product(hessian, row, row, (dim, 1, dim), 0)
            small.add_multiple(gradient, entries[0], row)
            entries = tail(entries, 1)


@inline
def decouple_held(tree: Tree, variable: Any, hessian: Floats, gradient: Floats) -> None:
    dim = len(gradient)
    for k in range(dim):
        if tree.numbers[holds_at(variable) + k]:
            for other in range(dim):
                hessian[k * dim + other] = hessian[other * dim + k] = 0.0
            hessian[k * dim + k] = 1.0
            gradient[k] = 0.0


@subroutine
def move_to(tree: Tree, work: Work, own: Neighborhood, step: Floats) -> float:
    """Apply a step. Returns the cost of the factors there, or infinity."""
    small.assign(window(tree.numbers, applied_at(tree.variables[own.variable]), len(step)), step)
    work.targets[0] = own.variable
    layout.update_estimates(tree, window(work.targets, 0, 1))
    layout.linearize(tree, tree.trial_groups, own.factors)
    cost = 0.0
    for k in range(len(own.factors)):
        cost += layout.cost_in(tree.trial_groups, tree.factors[own.factors[k]])
    return cost if math.isfinite(cost) else math.inf


class Scratch(NamedTuple):
    hessian: Floats
    prior_hessian: Floats
    damped: Floats
    gradient: Floats
    prior_gradient: Floats  # at the step of the linear system, `full`
    full: Floats
    current: Floats
    trial: Floats
    chosen: Floats
    best: Floats
    observer: Floats  # its place
    limits: Floats  # the least and the most distance from there; zeros if it has no observer
    spare: Floats


@subroutine
def prepare(tree: Tree, work: Work, own: Neighborhood) -> Scratch:
    variable = tree.variables[own.variable]
    dim = wide(variable.dim)
    square = dim * dim
    small.fill(window(work.dense, 0, 3 * square + 9 * dim + 2), 0.0)
    vectors = tail(work.dense, 3 * square)
    scratch = Scratch(
        window(work.dense, 0, square),
        window(work.dense, square, square),
        window(work.dense, 2 * square, square),
        window(vectors, 0, dim),
        window(vectors, dim, dim),
        window(vectors, 2 * dim, dim),
        window(vectors, 3 * dim, dim),
        window(vectors, 4 * dim, dim),
        window(vectors, 5 * dim, dim),
        window(vectors, 6 * dim, dim),
        window(vectors, 8 * dim, dim),
        window(vectors, 9 * dim, 2),
        window(vectors, 7 * dim, dim),
    )
    small.assign(scratch.full, tail(tree.numbers, applied_at(variable)))
    for k in range(len(own.priors)):
        prior = tree.cliques[own.priors[k]]
        priors.add_own_model(
            tree, work, prior, own.variable, scratch.prior_hessian, scratch.prior_gradient
        )
    return scratch
