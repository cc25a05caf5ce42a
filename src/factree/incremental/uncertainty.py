"""Covariances of a smoother's variables, and how well a candidate measurement fits them."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import Factors
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.errors import UnderconstrainedError
from factree.gaussian import blocks
from factree.incremental import layout, queries, snapshot
from factree.incremental.staging import estimates
from factree.incremental.store import AT, LiveFamily, Store
from factree.marginals.covariance import Frame, require_joint_fits, to_frame
from factree.runtime.arrays import Floats
from factree.symbolic.ranges import spans_of

_CANDIDATES_AT_ONCE = 64
_LEAST_FREE_MOTION = 1e-16  # squared, beside that of the unknown which is held


def _is_waiting(store: Store, slots: list[int]) -> NDArray[np.bool_]:
    flags: NDArray[np.bool_] = snapshot.block_columns(store, slots, layout.IS_WAITING, 1)[:, 0] != 0
    return flags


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


def squared_distances(
    store: Store, factors: Factors, members: list[tuple[LiveFamily, list[int]]]
) -> Floats:
    """r' (I + J S J')^-1 r for each factor's whitened r and J at the estimates, with no loss."""
    graph = Graph()
    distances = np.empty(len(factors))
    if len(factors) == 0:
        return distances
    for family, slots in members:
        table = graph.table_for(family.family)
        rows = table.include(np.ascontiguousarray(store.labels[slots, 1]))
        table.values[rows] = estimates(store, family, slots)
    graph.add(replace(factors, form=factors.form._replace(loss=None)))
    problem = Problem.of(graph)
    (run,) = blocks.linearize(problem, 1)
    slot_of = np.empty(len(problem.flags), np.int32)
    for (_, slots), own in zip(members, run.members.T, strict=True):
        slot_of[own] = slots
    families = list(store.families.values())
    for first in range(0, len(factors), _CANDIDATES_AT_ONCE):
        part = run.take(np.arange(first, min(first + _CANDIDATES_AT_ONCE, len(factors))))
        distinct, places = np.unique(slot_of[part.members], return_inverse=True)
        singles = [
            (families[store.variables["family"][slot]], [slot]) for slot in distinct.tolist()
        ]
        has_axes = any(family.in_world_axes for family, _ in members)
        covariance = (
            joint_in_frame(store, singles, "body") if has_axes else joint(store, distinct.tolist())
        )
        dims = store.variables["dim"][distinct]
        columns = spans_of((dims.cumsum() - dims)[places.ravel()], dims[places.ravel()]).reshape(
            len(places), -1
        )
        jacobians = part.matrices[..., :-1]
        residuals = part.matrices[..., -1:]
        spread = (
            jacobians @ covariance[columns[..., np.newaxis], columns[:, np.newaxis]] @ jacobians.mT
        )
        solved = np.linalg.solve(spread + np.eye(residuals.shape[1]), residuals)
        distances[first : first + len(places)] = (residuals * solved).sum(axis=(1, 2))
    return distances
