"""Removes variables from a nonlinear graph, leaving priors on their neighbours."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from factree.core.dense_factor import coordinate_slopes, dense_factors
from factree.core.factor import Factors
from factree.core.graph import Graph
from factree.core.problem import Family, Problem
from factree.core.rebuild import add_factors, add_variables
from factree.core.table import FIXED
from factree.core.variables import Keys
from factree.gaussian.blocks import Blocks
from factree.gaussian.linear_graph import LinearGraph
from factree.geometry.manifold import LieGroup
from factree.geometry.spaces import Vec
from factree.runtime.arrays import NONE, Floats, Indices, Mask


def _can_be_relative(families: Sequence[Family]) -> bool:
    group = families[0].space.manifold
    if group is None or not issubclass(group, LieGroup) or len(families) == 1:
        return False
    return all(family.space in (families[0].space, Vec(group.point_size)) for family in families)


def _priors(
    problem: Problem, families: list[Family], members: Indices, parts: list[Floats], is_map: bool
) -> Iterator[Factors]:
    """Dense factors that have the linear factors `parts` (a block a slot, then r) at the point.

    One that a rigid motion of all its variables leaves unchanged is stated relative to the first,
    so that it stays true however far a later loop closure moves them. If they are
    known to be one map, so is an anchored one, whose anchor then rests on the first.
    """
    rows = [own - family.variables.start for family, own in zip(families, members.T, strict=True)]
    values = [
        family.rows_in(problem.values)[own] for family, own in zip(families, rows, strict=True)
    ]

    def factors(
        chosen: Mask, origins: list[Floats], blocks: list[Floats], is_relative: bool
    ) -> Factors:
        keys = [
            Keys(f.table.family, f.table.ids[own[chosen]])
            for f, own in zip(families, rows, strict=True)
        ]
        matrices = np.concatenate([*blocks, parts[-1]], axis=2)[chosen]
        return dense_factors(keys, np.hstack(origins)[chosen], matrices, is_relative=is_relative)

    is_relative = np.zeros(len(members), np.bool_)
    if _can_be_relative(families):
        origins = [values[0]]
        blocks = [np.zeros_like(parts[0])]
        rest = parts[0]
        size = abs(parts[0])
        for family, run in itertools.groupby(range(1, len(families)), families.__getitem__):
            slots = list(run)
            dim = family.space.dim
            shape = len(slots), len(members), -1
            value = np.concatenate([values[k] for k in slots])
            frame = np.concatenate([values[0]] * len(slots))
            origin, slopes = coordinate_slopes(family, value, (families[0], frame))
            slopes = slopes.reshape(*shape[:2], dim, -1)
            block = np.array([parts[k] for k in slots]) @ np.linalg.inv(slopes[..., :dim])
            origins.extend(origin.reshape(shape))
            blocks.extend(block)
            rest = rest - (block @ slopes[..., dim:]).sum(axis=0)
            size = size + (abs(block) @ abs(slopes[..., dim:])).sum(axis=0)
        is_relative = abs(rest).max(axis=(1, 2)) <= 1e-10 * size.max(axis=(1, 2))
        if is_map and not families[0].in_world_axes:
            blocks[0] = rest
            is_relative[:] = True
        if is_relative.any():
            yield factors(is_relative, origins, blocks, True)
    if not is_relative.all():
        blocks = [
            part @ np.linalg.inv(coordinate_slopes(family, value, None)[1])
            if family.in_world_axes
            else part
            for family, value, part in zip(families, values, parts, strict=False)
        ]
        yield factors(~is_relative, values, blocks, False)


def as_factors(problem: Problem, run: Blocks, *, is_map: bool = False) -> Iterator[Factors]:
    families = list(problem.families.values())
    owners = np.searchsorted([family.variables.stop for family in families], run.members, "right")
    bounds = list(itertools.pairwise([0, *itertools.accumulate(run.sizes), None]))
    for pattern in sorted(set(map(tuple, owners.tolist()))):
        own = run.take((owners == pattern).all(axis=1))
        parts = [own.matrices[..., first:end] for first, end in bounds]
        order = sorted(range(len(pattern)), key=lambda k: not families[pattern[k]].space.manifold)
        yield from _priors(
            problem,
            [families[pattern[k]] for k in order],
            own.members[:, order],
            [*(parts[k] for k in order), parts[-1]],
            is_map,
        )


def _with_kept_variables_free(problem: Problem, leaves: Mask, touches: list[Mask]) -> Problem:
    """Only the factors that go. The priors must hold even if a fixed neighbour is freed later."""
    families = {
        name: f if f.held is None else replace(f, held=f.held & leaves[f.variables, np.newaxis])
        for name, f in problem.families.items()
    }
    batches = [
        replace(
            batch.take(np.flatnonzero(goes)),
            families=tuple(f and families[f.table.family.name] for f in batch.families),
        )
        for batch, goes in zip(problem.batches, touches, strict=True)
        if goes.any()
    ]
    flags = np.where(leaves, problem.flags, problem.flags & ~np.uint8(FIXED))
    return Problem(families, batches, problem.values, flags)


def marginalize(problem: Problem, leaves: Mask) -> Graph:
    """A graph without the variables in the mask, at the problem's values."""
    touches: list[Any] = [leaves[batch.members()].any(axis=0) for batch in problem.batches]
    graph = Graph()
    add_variables(graph, problem, ~leaves)
    add_factors(
        graph,
        (b.take(np.flatnonzero(~goes)) for b, goes in zip(problem.batches, touches, strict=True)),
    )
    part = _with_kept_variables_free(problem, leaves, touches)
    eliminated = leaves & (part.structure.numbers != NONE)
    selection = [family.keys(eliminated[family.variables]) for family in part.families.values()]
    for run in LinearGraph.of(part).marginalize(selection).runs:
        for factors in as_factors(part, run) if run.sizes else ():
            graph.add(factors)
    return graph
