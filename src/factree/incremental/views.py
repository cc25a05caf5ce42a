"""Kernels on the views that a leaving variable has of landmarks which stay.

A view of part of a landmark, such as a range, is not linear within the landmark's uncertainty
until that is small. Linearising it for good any sooner would invent information.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from factree.incremental import layout
from factree.incremental.layout import Tree, Work, holds_at, members
from factree.incremental.model_check import model_errors
from factree.incremental.neighborhood import (
    Neighborhood,
    add_factor_models,
    decouple_held,
    find_neighborhood,
    landmark_of,
    move_to,
    prepare,
)
from factree.linear import small
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.spans import tail, wide, window

_MOST_CHANGE = 0.25  # of a Jacobian

RATED = np.dtype(
    [("error", np.float64), ("worst_error", np.float64)]
    + [(name, np.int32) for name in ("factor", "landmark", "leaving", "factor_count")]
)


@subroutine
def _rate(tree: Tree, work: Work, entry: Any, axes: Floats) -> None:
    """The linear model's error, a standard deviation along the worst axis of a variable.

    `error` is on the better side, outward for a distant point, and `worst_error` on either. The
    axes are the columns of a matrix or, if that is empty, those with its neighbours held.
    """
    slot = wide(entry.factor)
    index = wide(entry.landmark)
    variable = tree.variables[index]
    dim = wide(variable.dim)
    own = find_neighborhood(tree, work, index)
    scratch = prepare(tree, work, own)
    small.assign(scratch.hessian, scratch.prior_hessian)
    add_factor_models(tree, tree.groups, own, scratch.hessian, scratch.gradient, scratch.spare)
    decouple_held(tree, variable, scratch.hessian, scratch.gradient)
    small.cholesky(scratch.hessian, dim, 0.0)
    small.transpose(scratch.hessian, dim)
    for k in range(dim):
        scratch.damped[k * dim + k] = 1.0
    small.solve(scratch.hessian, dim, scratch.damped, dim)
    for k in range(len(axes)):
        scratch.damped[k] = axes[k]
    own.factors[0] = slot
    alone = Neighborhood(index, window(own.factors, 0, 1), own.priors)
    entry.error = entry.worst_error = 0.0
    for axis in range(dim):
        hold = tree.numbers[holds_at(variable) + axis]
        if hold == layout.FIXED:
            continue
        least = math.inf
        for sign in (-1.0, 1.0):
            found = math.inf
            for k in range(dim):
                scratch.trial[k] = scratch.full[k] + sign * scratch.damped[k * dim + axis]
            if move_to(tree, work, alone, scratch.trial) < math.inf:
                error, change = model_errors(tree, work, tree.factors[slot])
                is_unbounded = hold == layout.UNMEASURED and _jacobians_differ(tree, slot)
                # A step along the ray spoils no residual, but a vague depth misweighs the view.
                is_unbounded |= len(axes) > 0 and change > _MOST_CHANGE**2
                found = math.inf if is_unbounded else math.sqrt(error) * (change > 0)
            least = min(least, found)
            entry.worst_error = max(entry.worst_error, found)
        entry.error = max(entry.error, least)
    move_to(tree, work, alone, scratch.full)


@inline
def _jacobians_differ(tree: Tree, slot: int) -> bool:
    factor = tree.factors[slot]
    old = layout.jacobian_in(tree, tree.groups, factor)
    new = layout.jacobian_in(tree, tree.trial_groups, factor)
    width = layout.width_of(tree, factor)
    differ = False
    for line in range(layout.height_of(tree, factor)):
        for at in range(line * width, (line + 1) * width - 1):
            differ |= old[at] != new[at]
    return differ


@kernel
def count_staying_points(
    tree: Tree, work: Work, index: int, family: int, leaving: Indices
) -> tuple[int, int]:
    """Those of a family that share a factor with a variable, and how many are in leaves."""
    state = tree.state[0]
    state.marks += 1
    for k in range(len(leaving)):
        tree.variables[leaving[k]].mark = state.marks
    count = in_leaves = 0
    factors = find_neighborhood(tree, work, index).factors
    for k in range(len(factors)):
        own = members(tree, tree.factors[factors[k]])
        for slot in range(len(own)):
            point = tree.variables[own[slot]]
            if point.family == family and point.mark != state.marks:
                point.mark = state.marks
                count += 1
                in_leaves += tree.cliques[point.clique].child_count == 0
    return count, in_leaves


@kernel
def rate_views(tree: Tree, work: Work, rated: Annotated[NDArray[Any], RATED], axes: Floats) -> None:
    """Fill in the errors that linearising each for good would risk. `axes` has a matrix for each,
    or none."""
    for k in range(len(rated)):
        size = min(tree.variables[rated[k].landmark].dim ** 2, len(axes))
        _rate(tree, work, rated[k], window(axes, 0, size))
        axes = tail(axes, size)


@kernel
def list_partial_views(
    tree: Tree, work: Work, leaving: Indices, rated: Annotated[NDArray[Any], RATED]
) -> int:
    """List the factors of the leaving variables that view a landmark which stays, but not all of
    it. Returns their count."""
    state = tree.state[0]
    state.marks += 1
    for k in range(len(leaving)):
        tree.variables[leaving[k]].mark = state.marks
    count = 0
    for k in range(len(leaving)):
        factors = find_neighborhood(tree, work, leaving[k]).factors
        for at in range(len(factors)):
            factor = tree.factors[factors[at]]
            index = landmark_of(tree, factor)
            if index == NONE or tree.variables[index].mark == state.marks:
                continue
            if layout.height_of(tree, factor) < tree.variables[index].dim:
                rated[count].factor = factors[at]
                rated[count].landmark = index
                rated[count].leaving = leaving[k]
                rated[count].factor_count = len(factors)
                count += 1
    return count
