"""A solve that first decides which factors are false, and then fits the rest."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.core.group import Handle
from factree.core.hypotheses import has_hypotheses
from factree.core.problem import Batch, Problem
from factree.errors import Interrupted
from factree.factors.uncertain import is_uncertain
from factree.initialize.guesses import with_values
from factree.robust.candidates import Candidates
from factree.robust.corroboration import uncorroborated
from factree.robust.estimate import Estimate
from factree.robust.policies import POLICIES, apply_default_policy
from factree.robust.scale import at_estimated_scales
from factree.robust.sensors import sensors_of
from factree.robust.start import Solver
from factree.runtime.arrays import Mask

_PROHIBITIVE_COST = 1e100


def _mostly_rejected(candidates: Candidates, inliers: Mask) -> str:
    """A remark for the reason, since what is left may pass the chi-square check all the same."""
    remarks = []
    for sensor in sensors_of(candidates):
        count = len(sensor.factors)
        if 2 * (rejected := np.count_nonzero(~inliers[sensor.factors])) > count > 1:
            remarks.append(f"; {rejected:,} of the {count:,} {sensor.name} were rejected")
    advice = ": if they are not false, some noise is stated far too low" if remarks else ""
    return "".join(remarks) + advice


def _without_stated_limit(batch: Batch) -> Batch:
    """Uncertain edges whose null hypothesis cannot win, so that it does not overrule the verdict.

    It goes by the stated noise, and Open3D states only a count of correspondences.
    """
    *others, _ = batch.columns.arguments
    offsets = np.array([[0.0, _PROHIBITIVE_COST]])
    return replace(batch, columns=replace(batch.columns, arguments=[*others, offsets]))


def candidates_of(problem: Problem, trusted: Sequence[Handle] | None = None) -> Candidates:
    batches = [_without_stated_limit(b) if is_uncertain(b) else b for b in problem.batches]
    return Candidates(replace(problem, batches=batches), trusted)


def find_inliers(estimate: Estimate, asked: str | None = None) -> tuple[str, Mask]:
    """The policy that was used, and its inliers. `asked` names one, or is None for the default."""
    method = asked or "consensus"

    def run(estimate: Estimate) -> Mask:
        nonlocal method
        if asked:
            inliers = POLICIES[asked].find_inliers(estimate)
        else:
            method, inliers = apply_default_policy(estimate)
        return inliers

    inliers = at_estimated_scales(estimate, run, lambda own: POLICIES[method].refine(estimate, own))
    return method, inliers


def solve_by_rejection(
    problem: Problem,
    options: Options,
    asked: str | None,
    trusted: Sequence[Handle] | None,
    solve: Solver,
) -> Solution:
    """`asked` names a policy, or is None for the default. `solve` fits what is kept."""
    began = time.perf_counter()
    candidates = candidates_of(problem, trusted)
    if not candidates.mask.any():
        return replace(solve(candidates.whole, options), robust=asked or "consensus")
    estimate = Estimate(candidates, options)
    with np.errstate(all="ignore"):  # a factor that overflows is simply rejected
        method, inliers = find_inliers(estimate, asked)
        unchecked = uncorroborated(estimate, inliers)

    def as_callers(solution: Solution) -> Solution:
        """As a solution of the whole job, from the caller's guess."""
        return replace(
            solution,
            reason=solution.reason + _mostly_rejected(candidates, inliers),
            history=[step._replace(seconds=step.seconds + seconds) for step in solution.history],
            times={"reject": seconds, **solution.times},
            start="rejection" if solution.start == "guess" else solution.start,
            problem=replace(cleaned, values=estimate.guess),
            guess=estimate.guess,
            robust=method,
            rejected_batches=tuple(candidates.part(~inliers, problem).batches),
            uncorroborated_batches=tuple(candidates.part(unchecked, problem).batches),
        )

    values = estimate.values
    while True:
        cleaned = candidates.part(inliers, with_values(candidates.whole, values))
        if has_hypotheses(cleaned):  # its own search for a start would only repeat this one
            options = options._replace(initialize=False)
        seconds = time.perf_counter() - began
        try:
            solution = solve(cleaned, options)
        except Interrupted as interrupt:
            raise Interrupted(as_callers(interrupt.solution)) from None
        values = solution.values
        # This solve has the stated noise and better starts, so it may meet what was rejected.
        if not solution.converged or not (is_met := candidates.are_met(values) & ~inliers).any():
            return as_callers(solution)
        inliers = inliers | is_met
