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
from factree.robust.candidates import Suspects
from factree.robust.consensus import grow_consensus
from factree.robust.corroboration import uncorroborated
from factree.robust.estimate import Estimate
from factree.robust.exchange import exchange_closures
from factree.robust.rrr import check_clusters
from factree.robust.scale import at_estimated_scales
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


def _truncated_cost(estimate: Estimate) -> float:
    suspects = estimate.suspects
    limits = np.where(suspects.mask, suspects.limits(), np.inf)
    return float(np.minimum(estimate.squares(), limits).sum())


def _are_mostly_sightings(suspects: Suspects) -> bool:
    sightings = sum(
        suspects.mask[own].sum()
        for batch, own in suspects.batches()
        if len({family for family, _ in batch.variables}) > 1
    )
    return bool(2 * sightings > suspects.mask.sum())


def best_method(estimate: Estimate) -> tuple[str, Mask]:
    """Consensus needs odometry to grow from, and a factorisation of the whole graph.

    With landmarks, graduation is quicker, and can pull right a map whose odometry drifts far more
    than its noise allows. Many false sightings can mislead it, so then both are tried.
    """
    suspects = estimate.suspects
    start = estimate.values
    can_grow = estimate.can_judge
    if can_grow and not _are_mostly_sightings(suspects):
        return "consensus", grow_consensus(estimate)
    kept = reweighting.graduated_truncation(estimate) | ~suspects.mask
    if can_grow and (~kept).sum() > _DOUBTFUL_SHARE * suspects.mask.sum():
        values = estimate.values
        cost = _truncated_cost(estimate)
        estimate.values = start
        rival = grow_consensus(estimate)
        if _truncated_cost(estimate) < cost:
            return "consensus", rival
        estimate.values = values
    return "gnc-tls", kept


def _handles(graph: Graph, trusted: Handle | Sequence[Handle] | None) -> list[Handle] | None:
    if trusted is None:
        return None
    for handle in (handles := as_handles(trusted)):
        graph.group_of(handle)  # refuses another graph's
    return handles


def solve_robustly(
    graph: Graph, options: Options, method: str | None, trusted: Handle | Sequence[Handle] | None
) -> Solution:
    began = time.perf_counter()
    suspects = Suspects(Problem.of(graph), _handles(graph, trusted))
    if not suspects.mask.any():
        return replace(solve_batch(suspects.whole, options), robust=method or "consensus")
    estimate = Estimate(suspects, options)
    asked = method

    def run(estimate: Estimate) -> Mask:
        nonlocal method
        method, kept = (asked, METHODS[asked](estimate)) if asked else best_method(estimate)
        kept = kept | ~suspects.mask
        return exchange_closures(estimate, kept) if method == "consensus" else kept

    with np.errstate(all="ignore"):  # a factor that overflows is simply rejected
        kept = at_estimated_scales(estimate, run)
        doubtful = uncorroborated(estimate, kept)
    problem = suspects.part(kept, suspects.whole)
    seconds = time.perf_counter() - began

    def as_callers(solution: Solution) -> Solution:
        """As a solution of the whole job, from the caller's guess."""
        return replace(
            solution,
            history=[step._replace(seconds=step.seconds + seconds) for step in solution.history],
            times={"reject": seconds, **solution.times},
            start="rejection" if solution.start == "guess" else solution.start,
            problem=replace(problem, values=estimate.guess, flags=cleaned.flags),
            guess=estimate.guess,
            robust=method,
            rejected_batches=tuple(suspects.part(~kept, suspects.whole).batches),
            uncorroborated_batches=tuple(suspects.part(doubtful, suspects.whole).batches),
        )

    cleaned = replace(with_values(suspects.whole, estimate.values), batches=problem.batches)
    if has_doubts(cleaned):  # its own search for a start would only repeat this one
        options = options._replace(initialize=False)
    try:
        return as_callers(solve_batch(cleaned, options))
    except Interrupted as interrupt:
        raise Interrupted(as_callers(interrupt.solution)) from None
