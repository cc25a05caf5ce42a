"""`Descent` with `LevenbergMarquardt`, compiled, for a block of small pieces of one shape.

Each piece takes the steps that it would take alone. A round linearises the pieces that have not
ended, and then each decides on its next trial values. Where `Descent.run` has a place in its loop,
a piece has a phase.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.linear import lanes
from factree.linear.small import assign
from factree.nonlinear import piece_evaluator as evaluator
from factree.nonlinear.piece_evaluator import Layout, Workspace
from factree.runtime.arrays import Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import tail, window

# The phases, which say what the values to be linearised are.
_GUESS = 0
_ON_TRIAL = 1
_UPHILL = 2  # the watchdog may step on from them
_REVERTED = 3
_LAST = 4  # the end of a negligible step

_NEARLY_EXACT = 1e-9  # a cost; a larger one is not compared with rounding after each step

# The endings. Of those that have converged, a later one has weaker evidence.
RUNNING = 0
CONVERGED = 1
ROUNDED = 2
CONVERGED_BY_TRIAL = 3
OUT_OF_ITERATIONS = 4
BLOCKED = 5
STUCK = 6
NOT_FINITE = 7

PIECE = np.dtype(  # the names are those of `Descent`, `_Progress` and `LevenbergMarquardt`
    [
        *((name, np.float64) for name in ("cost", "zero_cost", "trial_cost", "decrease")),
        *((name, np.float64) for name in ("damping", "shortening", "underestimate")),
        *((name, np.float64) for name in ("last_promise", "cost_at_full_failure", "first_cost")),
        *((name, np.int32) for name in ("iterations", "failures", "steps_since_full", "noted")),
        *((name, np.uint8) for name in ("phase", "ending", "verdict", "steps_uphill")),
        *((name, np.bool_) for name in ("is_full", "is_small", "is_unresolved", "is_trusted")),
        *((name, np.bool_) for name in ("met_nan", "met_barrier", "has_stagnated", "is_singular")),
    ],
    align=True,
)
ENTRY = np.dtype([("gain", float), ("predicted", float), ("tried", int), ("accepted", int)])


class Rules(NamedTuple):
    """The constants of the minimiser, its strategy and its criterion."""

    limit: int
    most_failures: int
    most_steps_uphill: int
    patience: int
    keeps_largest_scale: bool
    expects_exact_fit: bool  # then the damping falls with the cost, as in Fan and Yuan (2005)
    first_damping: float
    least_damping: float
    least_ratio: float
    least_pivot: float
    least_curvature: float
    close_prediction: float
    insignificant: float
    short_step: float
    cost_rounding: float
    value_rounding: float
    zero_cost: float
    ordinary_share: float
    steady_ratio: float
    stale_ratio: float
    plausible_variance: float
    mean_over_median: float


class Block(NamedTuple):
    """Its arrays of numbers have a row for each piece."""

    first: int  # of the layout's pieces
    pieces: Annotated[NDArray[Any], PIECE]
    tolerance: Floats
    sufficient_tolerance: Floats
    freedom: Floats
    largest_diagonal: Floats
    last_diagonal: Floats
    proposed: Floats  # the step on trial
    steps: Floats  # that or the watchdog's
    recent_costs: Floats  # a ring of `patience` rows, with a column for each piece
    running: Indices
    moving: Indices


class _Lane(NamedTuple):
    """One piece, while its triangle is in `systems`."""

    layout: Layout
    work: Workspace
    rules: Rules
    block: Block
    systems: lanes.Systems
    number: int
    place: int  # of the piece in the block
    history: Annotated[NDArray[Any], ENTRY]
    history_start: int


@inline
def _own(lane: _Lane, rows: Floats) -> Floats:
    return window(rows, lane.place * lane.systems.size, lane.systems.size)


@inline
def _diagonal(lane: _Lane, unknown: int) -> float:
    entry: float = lane.systems.diagonal[unknown * LANES + lane.number]
    return entry


@inline
def _scale(lane: _Lane, unknown: int) -> float:
    largest: float = _own(lane, lane.block.largest_diagonal)[unknown]
    return largest if largest > 0 else 1.0


@inline
def _update_scale(lane: _Lane) -> None:
    largest = _own(lane, lane.block.largest_diagonal)
    for k in range(len(largest)):
        now = _own(lane, lane.block.last_diagonal)[k] = _diagonal(lane, k)
        largest[k] = max(largest[k], now) if lane.rules.keeps_largest_scale else now


@inline
def _is_singular(lane: _Lane) -> bool:
    size = lane.systems.size
    is_held = lane.layout.is_held
    for k in range(size):
        pivot = lane.systems.triangle[k * (size + 2) * LANES + lane.number]
        if pivot * pivot <= lane.rules.least_pivot * _diagonal(lane, k) and not (
            len(is_held) and is_held[(lane.block.first + lane.place) * size + k]
        ):
            return True
    return False


@inline
def _rounding_cost(lane: _Lane) -> float:
    layout = lane.layout
    piece = lane.block.first + lane.place
    total = 0.0
    for index in range(len(layout.members)):
        member = layout.members[index]
        for slot in range(member.count):
            numbers = evaluator.numbers_of(layout, member, piece, slot, layout.accepted)
            largest = 1.0
            for k in range(member.size):
                largest = max(largest, abs(numbers[k]))
            for k in range(member.dim):
                size = largest if k < member.translation_size else 1.0
                size = size if member.code else numbers[k]
                total += size * size * _diagonal(lane, member.first_unknown + slot * member.dim + k)
    return lane.rules.value_rounding * total


@inline
def _risks_evaporation(lane: _Lane) -> bool:
    layout = lane.layout
    piece = lane.block.first + lane.place
    ratio = lane.rules.steady_ratio
    is_long = is_unsteady = False
    for index in range(len(layout.members)):
        member = layout.members[index]
        long_count = unsteady_count = 0
        for slot in range(0 if member.code else member.count):
            numbers = evaluator.numbers_of(layout, member, piece, slot, layout.accepted)
            for k in range(member.dim):
                unknown = member.first_unknown + slot * member.dim + k
                before = _own(lane, lane.block.last_diagonal)[unknown]
                after = _diagonal(lane, unknown)
                long_count += abs(_own(lane, lane.block.proposed)[unknown]) > abs(numbers[k])
                unsteady_count += not (after >= ratio * before and before >= ratio * after)
        ordinary = lane.rules.ordinary_share * member.count * member.dim
        is_long |= long_count > ordinary
        is_unsteady |= unsteady_count > ordinary
    return is_long and is_unsteady


@inline
def _is_negligible(lane: _Lane, decrease: float, cost: float, tolerance: float) -> bool:
    """As `Criterion.is_negligible`."""
    if not decrease <= tolerance * cost:
        return False
    if decrease <= tolerance * lane.rules.plausible_variance * lane.block.freedom[lane.place] / 2:
        return True
    piece = lane.block.first + lane.place
    count = over_count = 0
    for run in range(len(lane.layout.runs)):
        count += len(evaluator.costs_of(lane.layout, lane.work, run, piece))
    typical = decrease / tolerance / count / lane.rules.mean_over_median
    for run in range(len(lane.layout.runs)):
        costs = evaluator.costs_of(lane.layout, lane.work, run, piece)
        for k in range(len(costs)):
            over_count += costs[k] >= typical
    return 2 * over_count >= count


@inline
def _is_exhausted(lane: _Lane, piece: Any) -> bool:
    if piece.steps_since_full < lane.rules.patience and piece.failures == 0 and piece.has_stagnated:
        return True
    gain = piece.cost_at_full_failure - piece.cost
    return bool(piece.is_small) and (
        gain <= lane.rules.cost_rounding * piece.cost
        or _is_negligible(lane, gain, piece.cost, lane.block.tolerance[lane.place])
    )


@inline
def _is_blocked(lane: _Lane, piece: Any) -> bool:
    if not (piece.met_barrier or piece.met_nan):
        return False
    rounding = _rounding_cost(lane)
    promise = piece.last_promise
    if (
        piece.met_barrier
        and not (promise < 0.5 and promise <= rounding)
        and not _is_negligible(lane, promise, piece.cost, lane.rules.insignificant)
    ):
        return True
    systems = lane.systems
    gain = 0.0
    for k in range(systems.size):
        slope = 0.0
        for row in range(k + 1):
            first = row * (systems.size + 1) * LANES + lane.number
            side = systems.triangle[first + systems.size * LANES]
            slope += systems.triangle[first + k * LANES] * side
        gain += systems.is_free[k * LANES + lane.number] * slope * slope / _scale(lane, k) / 2
    most = max(lane.block.sufficient_tolerance[lane.place] * piece.cost, rounding)
    return bool(piece.met_nan) and not gain <= most


@inline
def _record(lane: _Lane, piece: Any, gain: float, accepted: bool) -> None:
    entry = lane.history[piece.iterations - lane.history_start]
    entry.gain += gain
    entry.predicted += piece.decrease
    entry.tried += 1
    entry.accepted += accepted
    piece.iterations += 1


@inline
def _accept_or_revert(lane: _Lane, piece: Any, cost: float) -> bool:
    layout = lane.layout
    slack = lane.rules.cost_rounding
    accepted: bool = cost < piece.cost or (piece.is_trusted and cost <= piece.cost * (1 + slack))
    piece.trial_cost = cost
    if accepted:
        evaluator.copy_values(layout, lane.block.first + lane.place, layout.accepted, layout.trial)
    else:
        evaluator.copy_values(layout, lane.block.first + lane.place, layout.trial, layout.accepted)
        piece.phase = _REVERTED
    lowered = min(cost, piece.cost) if accepted else piece.cost
    _record(lane, piece, piece.cost - lowered, accepted)
    piece.cost = lowered
    return accepted


@inline
def _note(lane: _Lane, piece: Any, ratio: float) -> None:
    """As `_Progress.note`."""
    rules = lane.rules
    has_failed = piece.phase == _REVERTED
    piece.steps_since_full += 1
    if piece.is_full:
        piece.steps_since_full = 0
        piece.met_barrier = False
        piece.last_promise = piece.decrease
        piece.cost_at_full_failure = piece.cost if has_failed else math.inf
    if has_failed:
        piece.failures += 1
        piece.met_nan = not math.isfinite(piece.trial_cost)
        if piece.met_nan and piece.decrease <= rules.short_step * piece.last_promise:
            piece.met_barrier = True
        piece.underestimate = 1.0
    else:
        piece.failures = 0
        piece.underestimate = 1 / min(max(2 - ratio, rules.least_curvature), 1.0)
    recent = tail(lane.block.recent_costs, lane.place)
    count = len(lane.block.pieces)
    recent[piece.noted % rules.patience * count] = piece.cost
    piece.noted += 1
    if piece.noted > rules.patience:
        tolerance = lane.block.sufficient_tolerance[lane.place]
        gain = recent[piece.noted % rules.patience * count] - piece.cost
        piece.has_stagnated = _is_negligible(lane, gain, piece.cost, tolerance)


@inline
def _set_damping(lane: _Lane, piece: Any, ratio: float, before: float) -> None:
    rules = lane.rules
    if piece.phase == _REVERTED:
        _update_scale(lane)
        step = _own(lane, lane.block.proposed)
        square = 0.0
        for k in range(len(step)):
            square += _scale(lane, k) * step[k] * step[k]
        curvature = 2 * piece.decrease / square - piece.damping if 0 < square < math.inf else 1.0
        piece.damping += (piece.shortening - 1) * max(curvature, piece.damping, rules.least_damping)
        piece.shortening *= 2
    else:
        least_ratio = rules.least_ratio
        if rules.expects_exact_fit:
            least_ratio = min(least_ratio, piece.cost / before)
        piece.damping *= max(least_ratio, 1 - (2 * min(ratio, 1.0) - 1) ** 3)
        piece.shortening = 2.0
    is_overdue = piece.steps_since_full >= rules.patience and piece.has_stagnated
    if (piece.is_small and not piece.is_full) or is_overdue:
        piece.damping = 0.0
        piece.shortening = 4.0


@inline
def _conclude(lane: _Lane, piece: Any, before: float) -> None:
    """After a step was accepted or reverted: end, or set the next one's damping."""
    may_be_exact = lane.rules.expects_exact_fit and piece.cost < _NEARLY_EXACT
    if piece.cost <= piece.zero_cost or (may_be_exact and piece.cost <= _rounding_cost(lane)):
        piece.ending = ROUNDED
    elif piece.phase == _REVERTED and piece.is_full:
        may_be_rounding = math.isfinite(piece.trial_cost) or piece.decrease < 0.5
        if piece.is_unresolved or (may_be_rounding and piece.decrease <= _rounding_cost(lane)):
            piece.ending = ROUNDED
    if piece.ending == RUNNING:
        ratio = 1.0 if piece.is_unresolved else (before - piece.cost) / piece.decrease
        _note(lane, piece, ratio)
        _set_damping(lane, piece, ratio, before)
        if piece.failures > lane.rules.most_failures:
            piece.ending = STUCK


@inline
def _begin(lane: _Lane, piece: Any, cost: float) -> None:
    if not math.isfinite(cost):
        piece.ending = NOT_FINITE
        return
    piece.cost = piece.first_cost = cost
    piece.failures = piece.steps_since_full = piece.noted = 0
    piece.met_nan = piece.met_barrier = piece.has_stagnated = False
    piece.zero_cost = lane.rules.zero_cost * min(1.0, cost)
    piece.damping = lane.rules.first_damping
    piece.shortening = 2.0
    piece.underestimate = 1.0
    piece.last_promise = piece.cost_at_full_failure = math.inf
    for k in range(lane.systems.size):
        _own(lane, lane.block.last_diagonal)[k] = _diagonal(lane, k)
        _own(lane, lane.block.largest_diagonal)[k] = 0.0


@inline
def _needs_fresh_scale(lane: _Lane, piece: Any) -> bool:
    """As the batch solver's check of a descent that has converged by trial."""
    negligible = lane.block.sufficient_tolerance[lane.place] * piece.cost
    if piece.first_cost - piece.cost <= negligible or piece.iterations >= lane.rules.limit:
        return False
    layout = lane.layout
    place = lane.block.first + lane.place
    for index in range(len(layout.members)):
        member = layout.members[index]
        for slot in range(member.count):
            numbers = evaluator.numbers_of(layout, member, place, slot, layout.accepted)
            for k in range(member.dim):
                unknown = member.first_unknown + slot * member.dim + k
                diagonal = _own(lane, lane.block.last_diagonal)[unknown]
                size = 1.0 if member.code else numbers[k]
                matters = size * size * diagonal > negligible
                if matters and lane.rules.stale_ratio * diagonal < _scale(lane, unknown):
                    return True
    return False


@inline
def _judge(lane: _Lane, piece: Any) -> bool:
    """Decide on the values that were linearised. Returns whether a step from them is wanted."""
    rules = lane.rules
    cost = evaluator.cost_of(lane.layout, lane.work, lane.block.first + lane.place)
    before = piece.cost
    phase = piece.phase
    if phase == _ON_TRIAL:
        miss = abs(before - cost - piece.decrease)
        if not miss <= rules.close_prediction * piece.decrease:
            if _risks_evaporation(lane):
                cost = before if cost < before else cost
            elif not piece.is_small:
                phase = _UPHILL
    may_go_on = piece.steps_uphill < rules.most_steps_uphill and piece.iterations + 1 < rules.limit
    if phase == _UPHILL and may_go_on and before <= cost < math.inf:
        piece.phase = _UPHILL
        piece.trial_cost = cost
        return True
    if phase == _GUESS:
        _begin(lane, piece, cost)
    else:
        is_current = phase == _REVERTED or _accept_or_revert(lane, piece, cost)
        if phase == _LAST:
            if piece.verdict == CONVERGED_BY_TRIAL and _needs_fresh_scale(lane, piece):
                piece.phase = _GUESS
            else:
                piece.ending = piece.verdict
        if phase == _LAST or not is_current:
            return False
        _conclude(lane, piece, before)
    piece.phase = _ON_TRIAL
    piece.is_singular = _is_singular(lane)
    if piece.ending == RUNNING and piece.iterations >= rules.limit:
        piece.ending = OUT_OF_ITERATIONS
    if piece.damping:
        _update_scale(lane)
    return bool(piece.ending == RUNNING)


@inline
def _pose_step(lane: _Lane, piece: Any) -> None:
    systems = lane.systems
    for k in range(systems.size):
        systems.shifts[k * LANES + lane.number] = piece.damping * _scale(lane, k)
        systems.floors[k * LANES + lane.number] = lane.rules.least_pivot * _diagonal(lane, k)
    if len(lane.layout.lower):
        evaluator.set_room(lane.layout, lane.block.first + lane.place, systems, lane.number)


@inline
def _take_step(lane: _Lane, piece: Any) -> bool:
    """Returns whether the piece moves by the step that was solved for."""
    block = lane.block
    decrease = lane.systems.decrease[lane.number]
    step = _own(lane, block.steps)
    for k in range(len(step)):
        step[k] = lane.systems.step[k * LANES + lane.number]
    if piece.phase == _UPHILL:
        if not piece.trial_cost - decrease < piece.cost:
            _accept_or_revert(lane, piece, piece.trial_cost)
            return False
        _record(lane, piece, 0.0, False)
        piece.steps_uphill += 1
        return True
    assign(_own(lane, block.proposed), step)
    piece.steps_uphill = 0
    piece.decrease = decrease
    piece.is_full = piece.damping == 0 and lane.systems.is_open[lane.number] == 0
    piece.is_unresolved = decrease <= lane.rules.cost_rounding * piece.cost
    piece.is_trusted = piece.is_unresolved and piece.is_full and decrease < piece.last_promise
    tolerance = block.tolerance[lane.place]
    is_negligible = _is_negligible(lane, piece.underestimate * decrease, piece.cost, tolerance)
    piece.is_small = is_negligible or piece.is_unresolved
    if is_negligible and piece.is_full:
        piece.phase = _LAST
        piece.verdict = CONVERGED
    elif _is_exhausted(lane, piece):
        piece.phase = _LAST
        piece.verdict = CONVERGED_BY_TRIAL
        if _is_blocked(lane, piece):
            piece.ending = BLOCKED
    return bool(piece.ending == RUNNING)


@inline
def _in_lane(shared: _Lane, index: int, place: int) -> _Lane:
    layout, work, rules, block, systems, _, _, history, history_start = shared
    return _Lane(layout, work, rules, block, systems, index, place, history, history_start)


@inline
def _step_group(shared: _Lane, group: Indices, moving_count: int) -> int:
    """For up to LANES pieces. Lists those that move, and returns the new length of that list."""
    block = shared.block
    systems = shared.systems
    are_all_ending = True
    for index in range(len(group)):
        are_all_ending &= block.pieces[group[index]].phase == _LAST
    if not are_all_ending:
        evaluator.factorize(shared.layout, shared.work, block.first, group, systems)
    wanted = 0
    for index in range(LANES):
        systems.is_open[index] = 0.0
        if index < len(group):
            lane = _in_lane(shared, index, group[index])
            if _judge(lane, block.pieces[lane.place]):
                _pose_step(lane, block.pieces[lane.place])
                systems.is_open[index] = 1.0
                wanted |= 1 << index
    if wanted:
        lanes.solve(systems, len(shared.layout.lower) > 0)
    for index in range(len(group)):
        lane = _in_lane(shared, index, group[index])
        if wanted >> index & 1 and _take_step(lane, block.pieces[lane.place]):
            block.moving[moving_count] = lane.place
            moving_count += 1
    return moving_count


@kernel
def iterate(
    layout: Layout,
    work: Workspace,
    rules: Rules,
    block: Block,
    systems: lanes.Systems,
    history: Annotated[NDArray[Any], ENTRY],
    history_start: int,
) -> int:
    """Until each piece has ended or has made the iterations that `history` has room for.

    Returns the count of the pieces that have not ended.
    """
    shared = _Lane(layout, work, rules, block, systems, 0, 0, history, history_start)
    count = len(block.pieces)
    for place in range(count):
        block.running[place] = place
    paused_count = 0
    while True:
        candidates = window(block.running, 0, count)
        count = 0
        for at in range(len(candidates)):
            piece = block.pieces[candidates[at]]
            if piece.ending == RUNNING and piece.iterations < history_start + len(history):
                block.running[count] = candidates[at]
                count += 1
            else:
                paused_count += piece.ending == RUNNING
        if count == 0:
            return paused_count
        evaluator.linearize(layout, work, block.first, window(block.running, 0, count))
        moving_count = 0
        for at in range(0, count, LANES):
            group = window(block.running, at, min(LANES, count - at))
            moving_count = _step_group(shared, group, moving_count)
        moving = window(block.moving, 0, moving_count)
        evaluator.retract(layout, work, block.first, moving, block.steps, systems.size)
