"""Runs the passes of one update, and starts again when one shows that it must be done otherwise."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from factree.core.problem import Problem
from factree.errors import NumericalError
from factree.incremental import equalities, layout, observability, snapshot
from factree.incremental.active_bounds import exchange_bounds
from factree.incremental.detach import (
    DUE,
    FREE_MOVES,
    LEAVE,
    RELINEARIZE,
    REMOVE,
    TEST_RANK,
    TOUCH,
)
from factree.incremental.marginalization import Departure, plan_departure
from factree.incremental.model_check import Tolerances
from factree.incremental.settings import Settings
from factree.incremental.staging import Staging
from factree.incremental.step_control import StepControl, is_step_sound
from factree.incremental.store import AT
from factree.incremental.transaction import AS_HELPER, run_pass, undo
from factree.nonlinear.evaluator import Evaluator
from factree.runtime import host, thread_pool

_MOST_THREADS = 4
_DEMAND_FOR_HELP = 2_000_000  # cycles of large fronts, in the last few passes
_LEAST_SHARED_FILL = 400_000  # a smaller tree is quicker in one core's cache
# After this many passes all that moves is relinearised, lest misfits spread a neighbour at a time.
_SELECTIVE_PASSES = 3
_GROSS_COST = 50.0  # for each factor: ten standard deviations
# The floor under QR's pivots, while there are free directions, is searched for in these steps.
_HIGHEST_LEAST_PIVOT = 1e-10
_LEAST_PIVOT_RATIO = 1e4
_MOST_SEARCHES = 6
_FREE_EXCHANGES = 10  # of the active bounds, after which they are released one at a time
_MOST_EXCHANGES = 200

NO_DEPARTURE = Departure([], [], [])


@dataclass
class Memory:
    """What later updates depend on besides the tree, as plain numbers."""

    serial: int = 0  # of the next factor
    step: int = 0  # updates that brought variables
    updates_since_due: int = 0
    fill_per_factor: float = 0.0
    is_root_form: bool = False  # whether the tree is eliminated by QR
    updates_in_root_form: int = 0
    free_directions: int = 0  # of groups that wait
    least_pivot: float = 0.0  # of its diagonal entry; QR holds an unknown with less
    noise_scale: float = 1.0
    strictness: float = 1.0  # see `tolerances_for`
    information: dict[str, list[float]] = field(default_factory=dict)  # see `equalities`

    def copy(self) -> "Memory":
        """Several times quicker than `dataclasses.replace`."""
        twin = object.__new__(Memory)
        twin.__dict__ = self.__dict__.copy()
        return twin


def events_for(kind: int, slots: Iterable[int]) -> list[int]:
    events: list[int] = []
    for slot in slots:
        events += kind, slot
    return events


class _StartAgain(Exception):
    pass


class Passes:
    """It changes `memory`, and leaves the tree to be confirmed or undone."""

    _kept_current: Sequence[int] = ()  # variables that move to their estimates in every pass
    is_settled = True
    has_iterated = False
    departure = NO_DEPARTURE
    _must_settle = False  # before anything leaves
    _has_retested = False
    _withdraw_rescue: Callable[[], None] | None = None
    _searches = 0

    def __init__(
        self, staging: Staging, settings: Settings, memory: Memory, tolerances: Tolerances
    ) -> None:
        self._staging = staging
        self._store = staging.store
        self._settings = settings
        self._memory = memory
        self._tolerances = tolerances
        # Both would evaluate factors outside the bounds.
        self._has_tried_relocation = self._has_tried_rescue = self._store.has_bounds
        self._is_monotone = settings.method == "dog-leg"
        self._free_directions: dict[int, int] = {}  # as diagnosed, by the number of the pass

    def run(self, relinearize: int, expired: list[int], requested: list[int]) -> int:
        """Returns the count of iterations."""
        free_directions = self._memory.free_directions
        if self._staging.fixed_poses and not self._has_tried_relocation:
            self._follow_fixed_pose()
        while True:
            try:
                iterations = self._attempt(relinearize, expired, requested)
            except _StartAgain:
                self._memory.free_directions = free_directions
            else:
                if self._withdraw_rescue:
                    self._withdraw_rescue()
                return iterations

    def _attempt(self, relinearize: int, expired: list[int], requested: list[int]) -> int:
        staging = self._staging
        counters = self._store.counters
        counters[AT.is_root_form] = self._memory.is_root_form
        self._store.measures[AT.least_pivot] = self._memory.least_pivot
        self._count = self._exchanges = 0
        self._control: StepControl | None = None
        # The oldest can go in the first pass, unless this update has news of them.
        has_news = bool(staging.placed or staging.loosened or self._memory.free_directions)
        has_news |= self._must_settle or self._store.has_bounds or self._store.has_equalities
        leave_last = bool(requested) or (
            bool(expired) and (has_news or not set(expired).isdisjoint(staging.observed))
        )
        events = staging.events
        if expired and not leave_last:
            events = events + self._departure_events(expired, [])
        if counters[AT.fill] > _LEAST_SHARED_FILL:
            self._call_helpers()
        most = self._settings.max_iterations
        while self._step(events, relinearize, can_repeat=self._count + 1 < most, may_exchange=True):
            if self.departure.is_loose and self.departure.variables:
                self._must_settle = True
                raise self._start_again()
            if self._count >= most:
                self.is_settled = False
                break
            events = []
            self.has_iterated = True
            if self._count >= _SELECTIVE_PASSES:
                events = self._relinearizing_visited()
            relinearize = FREE_MOVES | DUE
        if self._control and self._control.net_rise:  # the watchdog of Chamberlain et al. (1982)
            self._is_monotone = self.is_settled = True
            raise self._start_again()
        if self._control and self._control.has_shortened:
            is_misfit = self._store.measures[AT.checked_cost] > _GROSS_COST * counters[AT.checked]
            if is_misfit or not self.is_settled:
                self._try_rescue()
        if staging.placed and self._tolerances.component < 0 and self._count < most:
            # A value that is set can be far off, and no check covers priors or thin covariances.
            self._step(self._relinearizing_visited(), FREE_MOVES | DUE, can_repeat=False)
        if self._store.has_equalities:
            linearized = self._store.views()[1].linearized[: counters[AT.linearized]]
            equalities.require_met(self._store, linearized.tolist())
        iterations = self._count
        if leave_last:
            events = self._departure_events(expired, requested)
            self._step(events, FREE_MOVES | DUE if requested else 0, can_repeat=False)
        return iterations

    def _relinearizing_visited(self) -> list[int]:
        visited = self._store.views()[1].visited_variables
        return events_for(
            RELINEARIZE, visited[: self._store.counters[AT.visited_variables]].tolist()
        )

    def _follow_fixed_pose(self) -> None:
        from factree.incremental import relocation

        if jump := relocation.fixed_jump(self._store, *self._staging.fixed_poses[0]):
            self._has_tried_relocation = True
            relocation.relocate(self._staging, jump)

    def _follow_common_jump(self) -> None:
        from factree.incremental import relocation

        if jump := relocation.common_jump(self._store):
            self._has_tried_relocation = True
            again = self._start_again()
            relocation.relocate(self._staging, jump)
            raise again

    def _try_rescue(self) -> None:
        """Start again from the batch minimiser's values, once, if the work was about as much."""
        visited = self._store.counters[AT.visited_variables]
        total = sum(len(family.slots) for family in self._store.families.values())
        if self._has_tried_rescue or total > visited * self._count:
            return
        from factree.incremental.rescue import better_values

        self._has_tried_rescue = True
        if values := better_values(self._store):
            again = self._start_again()
            self._withdraw_rescue = self._staging.place_tentatively(values)
            self.is_settled = True
            raise again

    def _departure_events(self, expired: list[int], requested: list[int]) -> list[int]:
        self.departure = departure = plan_departure(self._store, expired, requested)
        events = events_for(LEAVE, departure.variables)
        if departure.discarded_factors:
            events += events_for(REMOVE, departure.discarded_factors)
            events += events_for(TEST_RANK, departure.weakened)
        return events

    def _call_helpers(self) -> None:
        tree, work = self._store.views()
        if work.task_queue.item(
            thread_pool.RECENT_LOAD
        ) > _DEMAND_FOR_HELP and not work.task_queue.item(thread_pool.WORKER_COUNT):
            no_events = np.empty(0, np.int32)
            helping = functools.partial(
                run_pass, tree, work, no_events, AS_HELPER, self._tolerances
            )
            thread_pool.attach_workers(
                work.task_queue, helping, min(host.thread_count(), _MOST_THREADS)
            )

    def _step(
        self, events: list[int], relinearize: int, *, can_repeat: bool, may_exchange: bool = False
    ) -> bool:
        """One pass. Returns whether it calls for another."""
        store = self._store
        counters = store.counters
        if self._kept_current:
            events = events + events_for(RELINEARIZE, self._kept_current)
        tree, work = store.views()
        status = run_pass(tree, work, np.array(events, np.int32), relinearize, self._tolerances)
        self._count += 1
        if status != layout.OK and status != layout.STEP_NOT_FINITE:
            self._recover(status)
        if counters[AT.is_imprecise] or counters[AT.imprecise_cliques]:
            self._review_pivots()
        else:
            self._memory.free_directions = 0
        if status == layout.STEP_NOT_FINITE:
            raise self._cure_overflow(counters[AT.culprit])
        if store.has_bounds and may_exchange and self._exchange_bounds():
            return True
        if not (counters[AT.misfits] or (self._control and self._control.net_rise)):
            return bool(counters[AT.is_unsettled])
        if counters[AT.wild_misfits] and self._count == 1 and not self._has_tried_relocation:
            self._follow_common_jump()
        is_early = self._count <= _SELECTIVE_PASSES and can_repeat and self._control is None
        is_free = self._tolerances.component < 0 and not self._is_monotone
        if is_early and is_free and is_step_sound(store, self._tolerances):
            return bool(counters[AT.misfits])
        if self._control is None:
            self._control = StepControl(store, self._tolerances, is_monotone=self._is_monotone)
        return self._control.settle(can_repeat=can_repeat)

    def _exchange_bounds(self) -> bool:
        """Such passes do not count toward the limit, since each is part of one step."""
        if self._exchanges == _MOST_EXCHANGES:
            return False
        if not exchange_bounds(*self._store.views(), self._exchanges > _FREE_EXCHANGES):
            return False
        self._exchanges += 1
        self._count = max(self._count - 1, 1)
        self._control = None
        return True

    def _start_again(self) -> _StartAgain:
        undo(*self._store.views())
        self.departure = NO_DEPARTURE
        return _StartAgain()

    def _recover(self, status: int) -> None:
        if status == layout.NOT_FINITE and self._withdraw_rescue:
            again = self._start_again()
            self._withdraw_rescue()
            self._withdraw_rescue = None
            raise again
        if status == layout.NOT_FINITE:
            raise self._cure_factors_not_finite()
        again = self._start_again()
        self._store.make_room(status)
        raise again

    def _cure_overflow(self, slot: int) -> Exception:
        """A landmark that has receded until nothing measures it starts again from its guess."""
        store = self._store
        family = list(store.families.values())[store.variables["family"][slot]]
        if family.space.manifold or slot in self._staging.placed or slot in self._staging.created:
            return NumericalError(
                f"The step of {snapshot.key_of(store, slot)} overflows. "
                "Check the new factors' units and noise."
            )
        again = self._start_again()
        guess = snapshot.block_columns(store, [slot], family.guess, family.space.size)[0]
        self._staging.place(family, slot, guess)
        return again

    def _cure_factors_not_finite(self) -> Exception:
        """They may be finite at the estimates, or at the values that their landmarks started at."""
        store = self._store
        staging = self._staging
        culprits = store.views()[1].checked[: store.counters[AT.checked]].tolist()
        groups = list(store.groups.values())
        members = {
            slot: family
            for _, number, row, _ in store.factors_at(culprits).values()
            for family, slot in zip(
                groups[number].families, groups[number].members[row].tolist(), strict=True
            )
        }
        problem = Problem.of(snapshot.points_graph(store, list(members), culprits)[0])
        error = Evaluator(problem, problem.values, 1).blame()
        lagging = [
            slot
            for slot, family in members.items()
            if snapshot.block_columns(store, [slot], family.applied, family.space.dim).any()
        ]
        again = self._start_again()
        if lagging := [slot for slot in lagging if slot not in self._kept_current]:
            self._kept_current = [*self._kept_current, *lagging]
            return again
        given = {*staging.placed, *staging.created}
        restarted = [s for s, f in members.items() if f.space.manifold is None and s not in given]
        if not restarted and not set(culprits) & set(staging.added.values()):
            restarted = [slot for slot in members if slot not in given]
        for slot in restarted:
            family = members[slot]
            start = family.guess if family.space.manifold is None else 0
            staging.place(
                family, slot, snapshot.block_columns(store, [slot], start, family.space.size)[0]
            )
        return again if restarted else error

    def _review_pivots(self) -> None:
        """Some have lost their precision. Go to QR, which holds just the unmeasured ones."""
        staging = self._staging
        store = self._store
        memory = self._memory
        if staging.loosened and not self._has_retested:
            self._has_retested = True
            staging.events += events_for(TEST_RANK, staging.loosened)
            raise self._start_again()
        if not memory.is_root_form:
            memory.is_root_form = True
            again = self._start_again()
            staging.events += events_for(TOUCH, snapshot.live_variables(store).tolist())
            raise again
        held = store.counters[AT.held_pivots]
        is_first = self._count == 1
        if self._count not in self._free_directions and (
            (is_first and staging.loosened)
            or (memory.free_directions and held != memory.free_directions)
            or not observability.are_determined_by_new_factors(
                store, list(staging.added.values()) if is_first else []
            )
        ):
            count = observability.count_free_directions(store, may_refuse=is_first)
            self._free_directions[self._count] = count
        memory.free_directions = self._free_directions.get(self._count, memory.free_directions)
        if not memory.free_directions:
            least_pivot = 0.0
        elif not memory.least_pivot:  # a floor of zero would believe a pivot that is only rounding
            least_pivot = _HIGHEST_LEAST_PIVOT
        elif held > memory.free_directions:
            least_pivot = memory.least_pivot / _LEAST_PIVOT_RATIO
        elif held < memory.free_directions:
            least_pivot = min(memory.least_pivot * _LEAST_PIVOT_RATIO, _HIGHEST_LEAST_PIVOT)
        else:
            return
        if least_pivot != memory.least_pivot and self._searches < _MOST_SEARCHES:
            self._searches += 1
            memory.least_pivot = least_pivot
            raise self._start_again()
