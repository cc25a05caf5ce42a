"""A second start for a hard graph: solve it outward from its anchors, a layer of poses at a time.

Each new layer begins from neighbours that are already right, so a loop closes while its error is
still small. Layers go by distance in the graph, which makes fewer and shorter loops than time does.
"""

from dataclasses import replace

import numpy as np

from factree.batch.guesses import NO_ROOTS, Chains, apply_guesses
from factree.batch.methods import LevenbergMarquardt
from factree.batch.sparse_system import SparseSystem, analyze_problem
from factree.batch.timing import Stopwatch
from factree.batch.trust_region import Descent
from factree.elimination.forest import Forest, grow_forest
from factree.elimination.graph import NONE, Indices
from factree.linear.front import Floats
from factree.model.problem import Problem
from factree.model.table import FIXED

# A stage costs a few iterations, so the largest graphs get fewer, thicker layers.
_MOST_STAGES, _FEWEST_STAGES, _MOST_FACTOR_VISITS = 200, 8, 10_000_000
_STAGE_ITERATIONS, _STAGE_TOLERANCE = 4, 1e-2


def _factor_stages(problem: Problem, pose_stages: Indices) -> list[Indices]:
    """A factor joins with its last pose; one without poses joins when its variables have."""
    stages = [pose_stages[batch.members()].max(axis=0) for batch in problem.batches]
    first_use = np.full(len(pose_stages), pose_stages.max(), np.int32)
    for batch, stage in zip(problem.batches, stages, strict=True):
        for members in batch.members():
            np.minimum.at(first_use, members[stage >= 0], stage[stage >= 0])
    return [
        np.where(stage >= 0, stage, first_use[batch.members()].max(axis=0))
        for batch, stage in zip(problem.batches, stages, strict=True)
    ]


def grow(whole: SparseSystem, chain: Chains, start: Floats) -> Floats:
    """Values for the whole problem. The stages borrow the memory of its factorisation."""
    problem, threads, memory = whole.problem, whole.analysis.threads, whole.cholesky.memory
    values, anchors = start.copy(), chain.anchors()
    forest = grow_forest(chain.a, chain.b, anchors.copy(), NO_ROOTS)
    visits = _MOST_FACTOR_VISITS // sum(batch.count for batch in problem.batches)
    thickness = -(
        -int(forest.depths.max(initial=1)) // min(_MOST_STAGES, max(visits, _FEWEST_STAGES))
    )
    layers = np.maximum(forest.depths - 1, 0) // thickness
    pose_stages = np.full(len(anchors), -1, np.int32)
    pose_stages[chain.a] = pose_stages[chain.b] = 0
    pose_stages[forest.variables] = layers
    stages = _factor_stages(problem, pose_stages)
    placed = anchors | (pose_stages >= 0)
    # The roots stay fixed, since the priors that anchor them may join only later.
    flags = problem.flags | (anchors & ~problem.pinned()) * np.uint8(FIXED)
    for stage in range(int(layers.max(initial=0)) + 1):
        chain.follow(Forest(*(column[layers == stage] for column in forest)), values)
        parts = (
            b.take(np.flatnonzero(s <= stage)) for b, s in zip(problem.batches, stages, strict=True)
        )
        part = replace(problem, batches=[batch for batch in parts if batch.count], flags=flags)
        apply_guesses(part, values, placed)
        placed |= part.structure.numbers != NONE
        system = SparseSystem(part, analyze_problem(part, threads), values, Stopwatch(""), memory)
        Descent(LevenbergMarquardt, _STAGE_TOLERANCE).run(system, _STAGE_ITERATIONS)
        values = system.values
    return values
