"""Covariances of a smoother's variables, and how well a candidate measurement fits them."""

from dataclasses import replace

import numpy as np

from factree.batch.covariance import Frame, require_joint_fits, to_frame
from factree.batch.moving_values import EPSILON
from factree.elimination.ranges import spans_of
from factree.errors import UnderconstrainedError
from factree.gaussian import blocks
from factree.incremental import queries, snapshot, state
from factree.incremental.staging import estimates
from factree.incremental.store import LiveFamily, Store
from factree.linear.front import Floats
from factree.model.factor import Factors
from factree.model.graph import Graph
from factree.model.problem import Problem

_CANDIDATES_AT_ONCE = 64


def joint(store: Store, slots: list[int]) -> Floats:
    """In the solver's own coordinates."""
    (tree, work), listed = store.views(), np.array(slots, np.int32)
    variables, unknowns = store.variables[listed], snapshot.step_places(store, listed)
    require_joint_fits(len(unknowns))
    if (is_waiting := store.numbers[variables["block"] + state.IS_WAITING] != 0).any():
        raise UnderconstrainedError(
            f"{snapshot.key_of(store, slots[is_waiting.argmax()])} is not determined yet, so it "
            "has no covariance. It needs more measurements."
        )
    start, pivots = queries.list_path(tree, work, listed)
    solved, diagonal = np.empty((len(unknowns), pivots)), np.zeros(len(unknowns))
    is_weak = queries.solve_on_path(tree, work, start, unknowns, store.zeros(), solved, diagonal)
    covariance = solved @ solved.T
    errors = covariance.diagonal() * diagonal * EPSILON ** (1.4 if store.use_qr else 1)
    if is_weak or not errors.max(initial=0) < 0.01:
        worst = int(listed.repeat(variables["dim"])[errors.argmax()])
        raise UnderconstrainedError(
            f"The covariance of {snapshot.key_of(store, worst)} is lost in rounding: next to "
            "nothing anchors it. Add an absolute measurement, or use linear_solver='qr'."
        )
    return covariance


def joint_in_frame(
    store: Store, members: list[tuple[LiveFamily, list[int]]], frame: Frame
) -> Floats:
    covariance, first = joint(store, [slot for _, slots in members for slot in slots]), 0
    for family, slots in members:
        dim, points = family.space.dim, snapshot.block_columns(store, slots, 0, family.space.size)
        changes = to_frame(family, points, frame)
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
    graph, distances = Graph(), np.empty(len(factors))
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
        has_axes = any(family.shifts for family, _ in members)
        covariance = (
            joint_in_frame(store, singles, "body") if has_axes else joint(store, distinct.tolist())
        )
        dims = store.variables["dim"][distinct]
        columns = spans_of((dims.cumsum() - dims)[places.ravel()], dims[places.ravel()]).reshape(
            len(places), -1
        )
        jacobians, residuals = part.matrices[..., :-1], part.matrices[..., -1:]
        spread = (
            jacobians @ covariance[columns[..., np.newaxis], columns[:, np.newaxis]] @ jacobians.mT
        )
        solved = np.linalg.solve(spread + np.eye(residuals.shape[1]), residuals)
        distances[first : first + len(places)] = (residuals * solved).sum(axis=(1, 2))
    return distances
