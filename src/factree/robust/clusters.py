"""Groups loop closures that join the same two stretches of a path.

A false closure seldom has such neighbours. But a corridor that looks like another gives a whole
cluster of false ones that vouch for each other, so a cluster must also be judged as one.
"""

import functools
import itertools

import numpy as np

from factree.autodiff.derivatives import gradients_at_zero
from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.between_factors import between_factors_of
from factree.core.residual import flatten
from factree.geometry.manifold import LieGroup
from factree.geometry.spaces import Space
from factree.linear.columns import COLUMNS, zero_columns
from factree.robust.candidates import Candidates
from factree.robust.simulation import Simulation, Statistics
from factree.runtime.arrays import Floats, Indices, Mask
from factree.symbolic.forest import connected_parts
from factree.symbolic.graph import Lists

_MOST_REACH = 10


@functools.cache
def rigid_motion_kernel(space: Space) -> Compiled:
    """The step of a pose that moves rigidly with another, by that one's step."""
    tape = Tape()
    pose, other = (space.wrap(tape.inputs(port, space.size)) for port in (0, 1))
    step = tape.inputs(-1, space.dim)
    if isinstance(pose, LieGroup):
        seen = pose.inverse() @ other
        moved = flatten((seen @ pose.exp(np.array(step)) @ seen.inverse()).log(), f"{space}.log")
    else:
        moved = list(step)
    rows = gradients_at_zero(moved, step)
    entries = [row.get(k, 0.0) for row in rows for k in range(space.dim)]
    return compile_program(Program(2, [entries], frozenset({0, 1})))


class Clusters:
    """Two closures are neighbours if each end of one is within `reach` poses of the other's.

    By default that is twice the usual step, since some front ends close loops at keyframes only.
    """

    def __init__(self, candidates: Candidates, reach: int | None = None) -> None:
        self._candidates = candidates
        ranks = candidates.ranks.astype(np.int64)
        self._links = [
            (link, candidates.slices[link.batch_index])
            for link in between_factors_of(candidates.problem)
        ]
        self.is_closure = candidates.is_closure
        self._later = np.zeros(len(candidates.mask), np.int32)
        ends = np.zeros(len(candidates.mask), np.int64)
        for link, own in self._links:
            a, b = ranks[link.a], ranks[link.b]
            self._later[own] = np.where(a < b, link.b, link.a)
            ends[own] = np.minimum(a, b) << 32 | np.maximum(a, b)
        # Closures with the same ends share a cell, so that many repeats make no more pairs.
        cells, self._cell_of = np.unique(ends[self.is_closure], return_inverse=True)
        if reach is None:
            steps = np.diff(np.unique(cells & 0xFFFFFFFF))
            reach = min(2 * int(np.median(steps)), _MOST_REACH) if len(steps) else 0
        pairs = [np.empty((0, 2), np.intp)]
        for down, across in itertools.product(range(reach + 1), range(-reach, reach + 1)):
            if (down, across) > (0, 0):
                wanted = cells + ((down << 32) + across)
                found = cells.searchsorted(wanted)
                hits = np.flatnonzero(np.append(cells, -1)[found] == wanted)
                pairs.append(np.column_stack([hits, found[hits]]))
        self._pairs = np.concatenate(pairs).astype(np.int32)
        self._cell_count = len(cells)

    def among(self, chosen: Mask) -> tuple[Indices, Indices]:
        """Each factor's cluster, and its size. Any but a chosen closure is alone in cluster -1."""
        is_used = np.zeros(self._cell_count, np.bool_)
        cells = self._cell_of[chosen[self.is_closure]]
        is_used[cells] = True
        pairs = self._pairs[is_used[self._pairs[:, 0]] & is_used[self._pairs[:, 1]]].ravel()
        starts = np.arange(0, len(pairs) + 1, 2, dtype=np.int32)
        own = connected_parts(Lists(starts, pairs), self._cell_count)[cells]
        labels = np.full(len(chosen), -1, np.int32)
        sizes = np.ones(len(chosen), np.int32)
        members = chosen & self.is_closure
        labels[members], sizes[members] = own, np.bincount(own)[own]
        return labels, sizes

    def test_slips(
        self, simulation: Simulation, values: Floats, in_fit: Mask
    ) -> tuple[Statistics, Indices]:
        """For each factor, the statistics of a slip of its whole cluster, and the cluster's size.

        A slip is one rigid error that all the closures of a cluster share.
        """
        labels, sizes = self.among(in_fit)
        slips = Statistics(*np.zeros((2, len(in_fit))))
        starts = self._candidates.problem.first_numbers
        for space in dict.fromkeys(link.space for link, _ in self._links):
            links = [(link, own) for link, own in self._links if link.space == space]
            members = np.zeros(len(in_fit), np.bool_)
            for _, own in links:
                members[own] = sizes[own] > 1
            targets = np.zeros(len(in_fit), np.int32)
            _, firsts, targets[members] = np.unique(
                labels[members], return_index=True, return_inverse=True
            )
            centres = self._later[members][firsts]
            dim = space.dim
            sums = zero_columns(len(firsts) * dim).reshape(-1, dim, COLUMNS)
            information = np.tile(1e-12 * np.eye(dim), (len(firsts), 1, 1))
            for link, own in links:
                factors = np.flatnonzero(members[own]).astype(np.int32)
                later = self._later[own][factors]
                target = targets[own][factors]
                motions = np.empty((len(factors), dim * dim))
                ports = Port(values, starts[later]), Port(values, starts[centres[target]])
                Launch().add(
                    rigid_motion_kernel(space), [*ports, Port(motions)], len(factors)
                ).run()
                both = simulation.jacobians(link.batch_index, factors)
                is_b = (later == link.b[factors])[:, np.newaxis, np.newaxis]
                slopes = np.where(is_b, both[..., dim:], both[..., :dim])
                weights = slopes @ motions.reshape(-1, dim, dim)
                simulation.add_residuals(link.batch_index, factors, weights, sums, target)
                np.add.at(information, target, weights.swapaxes(-1, -2) @ weights)
            distances, log_variances = simulation.judge(sums)
            log_variances -= np.linalg.slogdet(information)[1] / dim
            slips.distances[members] = distances[targets[members]]
            slips.log_variances[members] = log_variances[targets[members]]
        return slips, sizes
