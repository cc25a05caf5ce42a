"""A solve that first decides which factors are false, and then fits the rest."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.batch.solver import solve_batch
from factree.core.graph import Graph
from factree.core.group import Handle, as_handles
from factree.core.hypotheses import has_doubts
from factree.core.problem import Problem
from factree.errors import Interrupted
from factree.initialize.guesses import with_values
from factree.robust import reweighting
from factree.robust.candidates import Candidates
from factree.robust.consensus import grow_consensus
from factree.robust.corroboration import uncorroborated
from factree.robust.estimate import Estimate
from factree.robust.exchange import exchange_closures
from factree.robust.rrr import check_clusters
from factree.robust.scale import at_estimated_scales
from factree.robust.sensors import sensors_of
from factree.runtime.arrays import Mask

_DOUBTFUL_SHARE = 0.02

METHODS: dict[str, Callable[[Estimate], Mask]] = {
    "consensus": grow_consensus,
    "gnc-tls": reweighting.graduated_truncation,
    "gnc-gm": reweighting.graduated_geman_mcclure,
    "switchable": reweighting.switch_constraints,
    "max-mixture": reweighting.mix_with_null,
    "rrr": check_clusters,
}


def _are_mostly_sightings(candidates: Candidates) -> bool:
    sightings = sum(
        candidates.mask[own].sum()
        for batch, own in candidates.batches()
        if len({family for family, _ in batch.variables}) > 1
    )
    return bool(2 * sightings > candidates.mask.sum())


def best_method(estimate: Estimate) -> tuple[str, Mask]:
    """Consensus needs odometry to grow from, and a factorisation of the whole graph.

    With landmarks, graduation is quicker, and can pull right a map whose odometry drifts far more
    than its noise allows. Many false sightings can mislead it, so then both are tried.
    """
    candidates = estimate.candidates
    start = estimate.values
    can_grow = estimate.is_trajectory
    if can_grow and not _are_mostly_sightings(candidates):
        return "consensus", grow_consensus(estimate)
    kept = reweighting.graduated_truncation(estimate) | ~candidates.mask
    if can_grow and (~kept).sum() > _DOUBTFUL_SHARE * candidates.mask.sum():
        values = estimate.values
        cost = estimate.truncated_cost()
        estimate.values = start
        rival = grow_consensus(estimate)
        if estimate.truncated_cost() < cost:
            return "consensus", rival
        estimate.values = values
    return "gnc-tls", kept


def _handles(graph: Graph, trusted: Handle | Sequence[Handle] | None) -> list[Handle] | None:
    if trusted is None:
        return None
    for handle in (handles := as_handles(trusted)):
        graph.group_of(handle)  # refuses another graph's
    return handles


def _mostly_rejected(candidates: Candidates, kept: Mask) -> str:
    """A remark for the reason, since what is left may pass the chi-square check all the same."""
    remarks = []
    for sensor in sensors_of(candidates):
        count = len(sensor.factors)
        if 2 * (rejected := np.count_nonzero(~kept[sensor.factors])) > count > 1:
            remarks.append(f"; {rejected:,} of the {count:,} {sensor.name} were rejected")
    advice = ": if they are not false, some noise is stated far too low" if remarks else ""
    return "".join(remarks) + advice


def solve_robustly(
    graph: Graph, options: Options, method: str | None, trusted: Handle | Sequence[Handle] | None
) -> Solution:
    began = time.perf_counter()
    candidates = Candidates(Problem.of(graph), _handles(graph, trusted))
    if not candidates.mask.any():
        return replace(solve_batch(candidates.whole, options), robust=method or "consensus")
    estimate = Estimate(candidates, options)
    asked = method

    def run(estimate: Estimate) -> Mask:
        nonlocal method
        method, kept = (asked, METHODS[asked](estimate)) if asked else best_method(estimate)
        kept = kept | ~candidates.mask
        return exchange_closures(estimate, kept) if method == "consensus" else kept

    with np.errstate(all="ignore"):  # a factor that overflows is simply rejected
        kept = at_estimated_scales(estimate, run)
        doubtful = uncorroborated(estimate, kept)

    def as_callers(solution: Solution) -> Solution:
        """As a solution of the whole job, from the caller's guess."""
        return replace(
            solution,
            reason=solution.reason + _mostly_rejected(candidates, kept),
            history=[step._replace(seconds=step.seconds + seconds) for step in solution.history],
            times={"reject": seconds, **solution.times},
            start="rejection" if solution.start == "guess" else solution.start,
            problem=replace(cleaned, values=estimate.guess),
            guess=estimate.guess,
            robust=method,
            rejected_batches=tuple(candidates.part(~kept, candidates.whole).batches),
            uncorroborated_batches=tuple(candidates.part(doubtful, candidates.whole).batches),
        )

    values = estimate.values
    while True:
        cleaned = candidates.part(kept, with_values(candidates.whole, values))
        if has_doubts(cleaned):  # its own search for a start would only repeat this one
            options = options._replace(initialize=False)
        seconds = time.perf_counter() - began
        try:
            solution = solve_batch(cleaned, options)
        except Interrupted as interrupt:
            raise Interrupted(as_callers(interrupt.solution)) from None
        values = solution.values
        # This solve has the stated noise and better starts, so it may meet what was rejected.
        if not solution.converged or not (is_met := candidates.are_met(values) & ~kept).any():
            return as_callers(solution)
        kept = kept | is_met
