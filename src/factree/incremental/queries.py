"""Kernels that read a smoother's tree and change nothing that an update depends on."""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from factree.incremental import layout, priors
from factree.incremental.elimination import inverse_pivot
from factree.incremental.layout import Tree, Work, children, frontals
from factree.linear import front as dense
from factree.linear import small
from factree.linear.front import Front
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import tail, wide, window


@kernel
def name_touched(
    variables: Annotated[NDArray[Any], layout.VARIABLE],
    labels: NDArray[np.uint64],
    touched: Indices,
    since: int,
    rows: NDArray[np.uint64],
) -> None:
    """A row for each: its two labels, and whether it was relinearised since a pass."""
    for k in range(len(rows) // 3):
        rows[3 * k] = labels[2 * touched[k]]
        rows[3 * k + 1] = labels[2 * touched[k] + 1]
        rows[3 * k + 2] = variables[touched[k]].relinearized >= since


@kernel
def linearize(tree: Tree, factors: Indices) -> None:
    layout.linearize(tree, tree.groups, factors)


@kernel
def complete_variables(tree: Tree, listed: Indices) -> None:
    """Fill in their estimates and their diagonals of H."""
    layout.update_estimates(tree, listed)
    for k in range(len(listed)):
        clique = tree.cliques[tree.variables[listed[k]].clique]
        if frontals(tree, clique)[0] == listed[k]:
            diagonal = tail(tree.reals, layout.diagonal_at(clique))
            for at in range(clique.frontal_count):
                variable = tree.variables[frontals(tree, clique)[at]]
                for component in range(variable.dim):
                    tree.numbers[layout.information_at(variable) + component] = diagonal[component]
                diagonal = tail(diagonal, variable.dim)


@kernel
def list_trees(tree: Tree, stack: Indices, count: int, found: Indices) -> int:
    """Put the trees of the roots on a stack at the end of `found`. Returns where they start."""
    start = len(found)
    while count:
        count -= 1
        start -= 1
        found[start] = stack[count]
        below = children(tree, tree.cliques[found[start]])
        for k in range(len(below)):
            stack[count + k] = below[k]
        count += len(below)
    return start


@kernel
def list_path(tree: Tree, work: Work, listed: Indices) -> tuple[int, int]:
    """Put the cliques from some variables up to their roots at the end of `top`, children first.

    Returns where they start, and the count of their pivots.
    """
    state = tree.state[0]
    state.now += 1
    start = len(work.top)
    pivots = 0
    for k in range(len(listed)):
        index = tree.variables[listed[k]].clique
        length = 0
        while index != NONE and tree.cliques[index].marked != state.now:
            tree.cliques[index].marked = state.now
            work.orphans[length] = index
            length += 1
            pivots += tree.cliques[index].pivot_count
            index = tree.cliques[index].parent
        start -= length
        for at in range(length):
            work.top[start + at] = work.orphans[at]
    return start, pivots


@kernel
def list_unknowns(tree: Tree, listed: Indices, unknowns: Indices) -> None:
    for k in range(len(listed)):
        variable = tree.variables[listed[k]]
        for component in range(variable.dim):
            unknowns[component] = layout.step_at(variable) + component
        unknowns = tail(unknowns, variable.dim)


@inline
def _free_motion(tree: Tree, clique: Any, sides: Floats, solved: Floats) -> float:
    """What forward substitution left on pivots that nothing measures, squared and scaled."""
    front = layout.front_at(clique)
    total = 0.0
    row = 0
    for k in range(clique.frontal_count):
        variable = tree.variables[frontals(tree, clique)[k]]
        for component in range(variable.dim):
            is_free = not tree.numbers[layout.holds_at(variable) + component]
            if is_free and inverse_pivot(tree, front, row) == 0:
                rest = sides[row]
                for column in range(row):
                    entry = tree.reals[dense.row_start(front, row, 0) + column * LANES]
                    rest -= entry * solved[column]
                total += rest**2 / max(tree.reals[layout.diagonal_at(clique) + row], 1e-300)
            row += 1
    return total


@kernel
def solve_on_path(
    tree: Tree, work: Work, start: int, unknowns: Indices, y: Floats, out: Floats, free: Floats
) -> None:
    """Each row of `out` becomes a column of L^-1, on the path's pivots; and each entry of `free`
    how much that unknown moves along directions that nothing measures.

    Unknowns are places in `numbers`. `y` is zero, and has room for the tallest front after those.
    """
    first_pivot = len(tree.numbers)
    pivots = tail(y, first_pivot)
    sides = tail(work.front, LANES)
    for side in range(len(unknowns)):
        y[unknowns[side]] = 1.0
        for place in range(start, len(work.top)):
            clique = tree.cliques[work.top[place]]
            row = 0
            for k in range(clique.frontal_count):
                variable = tree.variables[frontals(tree, clique)[k]]
                first = layout.step_at(variable)
                for unknown in range(first, first + variable.dim):
                    pivots[row] = sides[row] = y[unknown]
                    y[unknown] = 0.0
                    row += 1
            own = layout.front_at(clique)
            front = Front(own.pivot_count, own.row_count, first_pivot, own.panel, own.update)
            dense.substitute_forward(tree.reals, front, tree.ints, clique.rows, y, work.front)
            if clique.held_count:
                free[side] += _free_motion(tree, clique, sides, pivots)
            for k in range(row):
                out[k] = pivots[k]
            out = tail(out, row)


@kernel
def distances(
    residuals: Floats, covariances: Floats, squares: Floats, log_variances: Floats
) -> None:
    """r' (I + C)^-1 r, and log det(I + C) over the size. It overwrites each r and C."""
    size = len(residuals) // len(squares)
    for k in range(len(squares)):
        whitened = window(residuals, k * size, size)
        root = window(covariances, k * size * size, size * size)
        for row in range(size):
            root[row * size + row] += 1.0
        small.cholesky(root, size, 0.0)
        log_variances[k] = 0.0
        for row in range(size):
            pivot = max(root[row * size + row], 1.0)  # as it is, but for rounding
            known = small.inner(window(root, row * size, row), window(whitened, 0, row))
            whitened[row] = (whitened[row] - known) / pivot
            log_variances[k] += 2 * math.log(pivot) / size
        squares[k] = small.inner(whitened, whitened)


@kernel
def prior_costs(tree: Tree, work: Work, listed: Indices) -> float:
    total = 0.0
    for k in range(len(listed)):
        total += priors.prior_cost(tree, work, tree.cliques[listed[k]])
    return total


@inline
def _transfer(tree: Tree, place: int, numbers: Floats, at: int, into_tree: bool) -> int:
    if into_tree:
        tree.reals[place] = numbers[at]
    else:
        numbers[at] = tree.reals[place]
    return at + 1


@kernel
def copy_prior(tree: Tree, index: int, numbers: Floats, into_tree: bool) -> None:
    """To or from the parts that `prior_parts` lists, as far as `numbers` reaches."""
    prior = tree.cliques[index]
    size = wide(prior.row_count)
    at = 0
    for is_source in range(2):
        start = layout.source_at(prior) if is_source else prior.numbers
        is_root_form = prior.source_is_root_form if is_source else prior.is_root_form
        for row in range(size if at < len(numbers) else 0):
            for column in range(row + 1):
                place = start + layout.triangle_entry(is_root_form, size, row, column)
                at = _transfer(tree, place, numbers, at, into_tree)
        start = start + layout.update_size(prior) if is_source else layout.diagonal_at(prior)
        for k in range(min(prior.origin_size if is_source else 2 * size, len(numbers) - at)):
            at = _transfer(tree, start + k, numbers, at, into_tree)


def prior_parts(size: int, origin_size: int) -> dict[str, int]:
    """The lengths of a prior's parts. Triangles are lower, and go by rows."""
    triangle = size * (size + 1) // 2
    return {
        "update": triangle,
        "diagonal": size,
        "probe": size,
        "source": triangle,
        "origins": origin_size,
    }


def read_prior(tree: Tree, index: int) -> dict[str, Floats]:
    prior = tree.cliques[index]
    parts = prior_parts(int(prior["row_count"]), int(prior["origin_size"]))
    ends = np.cumsum(list(parts.values()))
    numbers = np.empty(ends[-1])
    copy_prior(tree, index, numbers, False)
    return dict(zip(parts, np.split(numbers, ends[:-1]), strict=True))
