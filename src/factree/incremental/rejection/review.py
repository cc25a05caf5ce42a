"""Hands all that a smoother has, kept or rejected, to the batch method for a new verdict."""

import math
import statistics
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from factree.batch.options import Options
from factree.core.factor import SingleFactor
from factree.core.problem import Batch, Problem
from factree.core.rebuild import factors_from
from factree.errors import NumericalError, UnderconstrainedError
from factree.incremental.rejection.gate import judge_each
from factree.incremental.rejection.kinds import Guesses, Kinds, by_kind
from factree.incremental.rejection.ledger import Ledger
from factree.incremental.rejection.sensor import Sensor
from factree.robust.clusters import Clusters
from factree.robust.estimate import Estimate
from factree.robust.evidence import CROWD, MOST_SUPPORT
from factree.robust.rejection import candidates_of, find_inliers
from factree.robust.sensors import PLAUSIBLE_SCALE
from factree.runtime.arrays import Floats, Mask

if TYPE_CHECKING:
    from factree.incremental.smoother import Smoother

_GATE_MARGIN = 1.5  # over the worst that was kept
_MOST_EXCHANGE_FITS = 40  # a few times those of the consensus itself
_USUAL_CLUSTER = 0.75  # a quantile; the largest are several that touch by chance


def is_reviewable(ledger: Ledger) -> bool:
    """Not while a sensor goes by what it learnt from factors that have left the window.

    Only a review can take back a false fix, though, so a probation allows one.
    """
    sensors = ledger.kinds.sensors.values()
    is_misstated = any(s.scale > 1 for s in sensors) and not any(s.probation for s in sensors)
    is_overruling = any(s.overruling_gate for s in sensors)
    return not (ledger.engine.departed and (is_misstated or is_overruling))


def _sensor_of(batch: Batch, kinds: Kinds) -> Sensor:
    return kinds.of(factors_from(batch.take(np.arange(1)))).sensor


def _with_real_noise(problem: Problem, ledger: Ledger) -> Problem:
    """A window may have too few fixes to show what their sensors have learnt."""
    sensors = ledger.kinds.sensors.values()
    if not (ledger.engine.departed and any(sensor.scale > 1 for sensor in sensors)):
        return problem
    batches = []
    for batch in problem.batches:
        sensor = _sensor_of(batch, ledger.kinds)
        noise = batch.columns.noise / (sensor.scale**0.5 if sensor.fix_count else 1)
        batches.append(replace(batch, columns=replace(batch.columns, noise=noise)))
    return replace(problem, batches=batches)


def _calibrate(estimate: Estimate, inliers: Mask, kinds: Kinds) -> None:
    """Tell each sensor how far its true factors miss, and how many false ones come together."""
    candidates = estimate.candidates
    limits = candidates.limits() * estimate.scales()
    is_misstated = estimate.scale != 1 or (candidates.weights != 1).any()
    gates = np.where(limits > candidates.limits(), limits, 0.0)
    cluster_sizes = np.ones(len(inliers), np.int32)
    if estimate.is_trajectory:
        if is_misstated:  # the smoother's own distances go by the stated noise
            estimate.rescale(np.ones(len(inliers)))
        misses = _GATE_MARGIN * estimate.leave_one_out(inliers).distances * inliers
        gates = np.fmax(gates, misses if is_misstated else np.minimum(misses, limits))
        cluster_sizes = Clusters(candidates).among(~inliers)[1]
    members: dict[int, tuple[Sensor, Mask]] = {}
    for batch, own in zip(candidates.whole.batches, candidates.slices, strict=True):
        if candidates.mask[own].any():
            sensor = _sensor_of(batch, kinds)
            members.setdefault(id(sensor), (sensor, np.zeros_like(inliers)))[1][own] = True
    for sensor, is_own in members.values():
        sensor.reviewed_gate = float(gates.max(where=is_own & candidates.mask, initial=0))
        sensor.support = 1
        if sensor.is_closure and np.count_nonzero(is_false := is_own & ~inliers) >= CROWD:
            usual = int(np.quantile(cluster_sizes[is_false], _USUAL_CLUSTER))
            sensor.support = min(usual, MOST_SUPPORT) + 1


def _widen_gates(ledger: Ledger, admitted: list[int], expelled: dict[int, SingleFactor]) -> None:
    """If no false factor shut these out, the map drifts more than its noise allows."""
    if expelled:
        for factor in expelled.values():
            ledger.kinds.of(factor).sensor.overturned_gate = 0.0
        return
    for kind, own in by_kind(ledger.candidates(admitted)).items():
        if len(own) == 1:  # which may just be a borderline case
            continue
        sensor = kind.sensor
        usual = statistics.median(outcome.score for outcome in judge_each(own))
        gate = min(_GATE_MARGIN * usual, PLAUSIBLE_SCALE * sensor.limit)
        sensor.overturned_gate = max(sensor.overturned_gate, gate)


def _without_stuck_readings(ledger: Ledger) -> list[int]:
    """Of the rejected factors. A window that held only copies of one fix would follow them."""
    stuck = {tuple(own.last_reading) for own in ledger.kinds.sensors.values() if own.is_stuck}
    return sorted(k for k, factor in ledger.rejected.items() if factor.numbers not in stuck)


def _guesses(problem: Problem, values: Floats) -> Guesses:
    return {
        (family.table.family, label): row
        for family in problem.families.values()
        for label, row in zip(
            family.table.ids[: family.count].tolist(), family.rows_in(values).tolist(), strict=True
        )
    }


def review(smoother: "Smoother", ledger: Ledger, *, keeps_waiting: bool) -> None:
    """With `keeps_waiting`, it admits no closure that waits for support.

    Nothing contradicts those yet, but nor does anything contradict the newest false ones.
    """
    graph = smoother.graph()
    # The graph has the smoother's factors in the same order, and then its marginal priors.
    serial_at: dict[tuple[Any, int], int] = {
        (handle.group, row): serial
        for handle, live in zip(graph.factors, smoother.factors, strict=False)
        for row, serial in enumerate(np.ravel(live.serials).tolist())
    }
    reviewed = _without_stuck_readings(ledger)
    serial_at |= ledger.add_rejected(graph, reviewed)
    problem = Problem.of(graph)
    # Loading may change the order of the kinds, on which the sampled covariances depend.
    batches = sorted(problem.batches, key=lambda batch: serial_at.get((batch.group, 0), math.inf))
    problem = replace(problem, batches=batches)
    candidates = candidates_of(_with_real_noise(problem, ledger))
    inliers = ~candidates.mask
    values = None
    if candidates.mask.any():
        try:
            with np.errstate(all="ignore"):  # a factor that overflows is simply rejected
                estimate = Estimate(candidates, Options())
                estimate.most_exchange_fits = _MOST_EXCHANGE_FITS
                _, inliers = find_inliers(estimate)
                values = estimate.values if estimate.is_trajectory else None
                _calibrate(estimate, inliers, ledger.kinds)
        except (NumericalError, UnderconstrainedError):
            return  # the verdicts of the gates stand
    accepted = set(reviewed)
    expelled: dict[int, SingleFactor] = {}
    for batch, own in zip(problem.batches, candidates.slices, strict=True):
        for row in np.flatnonzero(~inliers[own]).tolist():
            if (serial := serial_at[batch.group, row]) in ledger.rejected:
                accepted.remove(serial)
            else:
                (expelled[serial],) = factors_from(batch.take(np.array([row]))).singles()
    admitted = sorted(accepted - ledger.waiting.keys() if keeps_waiting else accepted)
    _widen_gates(ledger, admitted, expelled)
    if admitted or expelled:
        # Wrong verdicts may have bent the map further than iterations can undo.
        is_whole = len(admitted) == len(accepted)
        guesses = _guesses(problem, values) if values is not None and is_whole else None
        ledger.change_verdicts(admitted, expelled, guesses)
    for sensor in ledger.kinds.sensors.values():
        sensor.record_review(has_admitted=bool(admitted))
        sensor.set_gate(has_lag=ledger.engine.window is not None)
