"""Covariances of a smoother's variables, and how well a candidate measurement fits them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import Factors
from factree.errors import UnderconstrainedError
from factree.geometry.manifold import LieGroup
from factree.incremental import layout, queries, snapshot
from factree.incremental.kinds import LiveFamily
from factree.incremental.linearization import Linearization
from factree.incremental.staging import estimates
from factree.incremental.store import AT, Store
from factree.marginals.covariance import Frame, require_joint_fits, to_frame
from factree.runtime.arrays import Floats, Indices
from factree.symbolic.ranges import spans_of

CANDIDATES_AT_ONCE = 64
_LEAST_FREE_MOTION = 1e-16  # squared, beside that of the unknown which is held


def _is_waiting(store: Store, slots: list[int]) -> NDArray[np.bool_]:
    flags = [store.numbers.item(store.blocks[slot] + layout.IS_WAITING) for slot in slots]
    return np.array(flags, np.bool_)


def _solve_on_path(store: Store, slots: list[int]) -> tuple[Floats, NDArray[np.bool_]]:
    """For each unknown a column of R^-T, and for each variable whether it is free to move."""
    tree, work = store.views()
    listed = np.array(slots, np.int32)
    unknowns = snapshot.step_places(store, listed)
    start, pivots = queries.list_path(tree, work, listed)
    solved = np.empty((len(unknowns), pivots))
    free_motion = np.zeros(len(unknowns))
    queries.solve_on_path(tree, work, start, unknowns, store.zeros(), solved, free_motion)
    is_free = np.zeros(len(slots), np.bool_)
    if free_motion.any():
        families = list(store.families.values())
        variables = store.variables[listed]
        offsets = np.array([family.information for family in families], np.int32)
        places = spans_of(variables["block"] + offsets[variables["family"]], variables["dim"])
        moves = free_motion * np.maximum(store.numbers[places], 1e-300) > _LEAST_FREE_MOTION
        is_free[np.arange(len(slots)).repeat(variables["dim"])[moves]] = True
    return solved, is_free


def is_determined(store: Store, slots: list[int]) -> NDArray[np.bool_]:
    determined = ~_is_waiting(store, slots)
    for place in np.flatnonzero(determined) if store.counters[AT.held_pivots] else ():
        determined[place] = not _solve_on_path(store, [slots[place]])[1][0]
    return determined


def joint(store: Store, slots: list[int]) -> Floats:
    """In the solver's own coordinates."""
    require_joint_fits(int(store.variables["dim"][slots].sum()))
    solved, is_free = _solve_on_path(store, slots)
    if (is_undetermined := is_free | _is_waiting(store, slots)).any():
        raise UnderconstrainedError(
            f"{snapshot.key_of(store, slots[is_undetermined.argmax()])} is not determined yet, so "
            "it has no covariance. ft.diagnose(smoother.graph()) says what is unmeasured."
        )
    covariance: Floats = solved @ solved.T
    return covariance


def relative_axes(store: Store, slots: list[int], given: list[int]) -> Floats:
    """For each variable, a root of its covariance were another variable known; all flattened."""
    distinct = list(dict.fromkeys(slots + given))
    ends = store.variables["dim"][distinct].cumsum()
    solved = np.nan_to_num(_solve_on_path(store, distinct)[0], posinf=0, neginf=0)
    rows = dict(zip(distinct, np.split(solved, ends[:-1]), strict=True))
    axes = []
    for slot, other in zip(slots, given, strict=True):
        dim = len(rows[slot])
        both = np.vstack([rows[other], rows[slot]])
        root: Any = np.linalg.qr(np.vstack([both.T, np.zeros((len(both), len(both)))]), mode="r")
        vectors, lengths, _ = np.linalg.svd(root[-dim:, -dim:].T)
        axes.append((vectors * lengths).ravel())
    return np.concatenate(axes)


def joint_in_frame(
    store: Store, members: list[tuple[LiveFamily, list[int]]], frame: Frame
) -> Floats:
    covariance = joint(store, [slot for _, slots in members for slot in slots])
    first = 0
    for family, slots in members:
        dim = family.space.dim
        # Poses that moved together since they were linearised took their own axes with them.
        at = 0 if family.in_world_axes else family.estimate
        values = snapshot.block_columns(store, slots, at, family.space.size)
        changes = to_frame(family, values, frame)
        for index, change in enumerate(() if changes is None else changes):
            own = slice(first + index * dim, first + (index + 1) * dim)
            covariance[own] = change @ covariance[own]
            covariance[:, own] = covariance[:, own] @ change.T
        first += dim * len(slots)
    return covariance


class Innovations(NamedTuple):
    """What the smoother predicts of some factors of one kind that are not in it."""

    residuals: Floats  # whitened, with shape (factors, size)
    spreads: Floats  # J R^-1, so that the predictions' covariance is its product with its transpose
    is_determined: NDArray[np.bool_]  # whether all a factor's variables are


def needs_tree_jacobians(factors: Factors) -> bool:
    """Whether to take their Jacobians at the tree's points of linearisation, not the estimates.

    Only there does the uncertainty that a pose shares with its neighbours cancel exactly, and that
    may be millions of times the noise.
    """
    spaces = [family.space for family in factors.families if family]
    return len(spaces) > 1 and any(issubclass(s.manifold or object, LieGroup) for s in spaces)


def innovations(store: Store, members: Indices, linearized: Floats) -> Innovations:
    """`members` has a row of slots for each factor, and `linearized` its whitened [J r]."""
    slots = list(dict.fromkeys(members.ravel().tolist()))
    solved, is_free = _solve_on_path(store, slots)
    is_free |= _is_waiting(store, slots)
    if len(slots) < members.size:
        place_of = {slot: place for place, slot in enumerate(slots)}
        places = [place_of[slot] for slot in members.ravel().tolist()]
        dims = store.variables["dim"][slots]
        solved = solved[spans_of((dims.cumsum() - dims)[places], dims[places])]
        is_free = is_free[places]
    jacobians = linearized[..., :-1]
    if not np.isfinite(jacobians).all():  # such a factor goes by its residual alone
        jacobians = np.where(np.isfinite(jacobians).all((1, 2), keepdims=True), jacobians, 0)
    spreads = jacobians @ solved.reshape(len(members), jacobians.shape[2], solved.shape[1])
    is_determined = np.logical_and.reduce(~is_free.reshape(members.shape), axis=1)
    return Innovations(linearized[..., -1], spreads, is_determined)


def distances_of(residuals: Floats, covariances: Floats) -> tuple[Floats, Floats]:
    """r' (I + C)^-1 r, and the logarithm of the variance I + C as a mean over its axes."""
    squares = np.empty(len(residuals))
    log_variances = np.empty(len(residuals))
    queries.distances(residuals.copy(), covariances.copy(), squares, log_variances)
    return squares, log_variances


def squared_distances(
    store: Store, factors: Factors, members: list[tuple[LiveFamily, list[int]]]
) -> Floats:
    """r' (I + J S J')^-1 r for each factor's whitened r at the estimates, with no loss."""
    distances = np.empty(len(factors))
    if len(factors) == 0:
        return distances
    axes = tuple(family.in_world_axes for family, _ in members)
    linearization = Linearization(factors, axes, len(factors))
    linearization.fill([estimates(store, *member) for member in members], factors)
    linearized = linearization.run().copy()
    if needs_tree_jacobians(factors):
        points = [snapshot.block_columns(store, own, 0, f.space.size) for f, own in members]
        linearization.fill(points, factors)
        linearized[..., :-1] = linearization.run()[..., :-1]
    slots = np.array([own for _, own in members], np.int32).T
    for first in range(0, len(factors), CANDIDATES_AT_ONCE):
        part = slice(first, first + CANDIDATES_AT_ONCE)
        residuals, spreads, are_determined = innovations(store, slots[part], linearized[part])
        if not are_determined.all():
            joint(store, slots[part][are_determined.argmin()].tolist())  # names the variable
        distances[part], _ = distances_of(residuals, spreads @ spreads.swapaxes(-1, -2))
    return distances
