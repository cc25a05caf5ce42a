"""Runs the passes of one update, and starts again when one shows that it must be done otherwise."""

import functools
from collections.abc import Callable

import numpy as np

from factree.incremental import equalities, layout
from factree.incremental.active_bounds import exchange_bounds
from factree.incremental.detach import (
    DUE,
    FREE_MOVES,
    LEAVE,
    RELINEARIZE,
    REMOVE,
    TEST_RANK,
)
from factree.incremental.marginalization import Departure, plan_departure
from factree.incremental.memory import Memory
from factree.incremental.model_check import Tolerances
from factree.incremental.precision import PivotReview
from factree.incremental.recovery import (
    StartAgain,
    cure_factors_not_finite,
    cure_overflow,
    start_again,
)
from factree.incremental.settings import Settings
from factree.incremental.staging import Staging, events_for
from factree.incremental.step_control import GROSS_COST, StepControl, is_step_sound
from factree.incremental.store import AT
from factree.incremental.transaction import AS_HELPER, run_pass
from factree.runtime import host, thread_pool

_MOST_THREADS = 4
_DEMAND_FOR_HELP = 2_000_000  # cycles of large fronts, in the last few passes
_LEAST_SHARED_FILL = 400_000  # a smaller tree is quicker in one core's cache
# After this many passes all that moves is relinearised, lest misfits spread a neighbour at a time.
_SELECTIVE_PASSES = 3
_CRAWLING_PASSES = 10
_BOUNDED_PROPAGATE = 1e-8
_FREE_EXCHANGES = 10  # of the active bounds, after which they are released one at a time
_MOST_EXCHANGES_EACH = 20  # for each variable, against cycling by rounding

NO_DEPARTURE = Departure([], [], [])


class Passes:
    """It changes `memory`, and leaves the tree to be confirmed or undone."""

    is_settled = True
    has_iterated = False
    departure = NO_DEPARTURE
    _must_settle = False  # before anything leaves
    _withdraw_rescue: Callable[[], None] | None = None
    _has_tried_relocation = False
    _has_tried_rescue = False
    _pivots: PivotReview | None = None

    def __init__(
        self, staging: Staging, settings: Settings, memory: Memory, tolerances: Tolerances
    ) -> None:
        self._staging = staging
        self._store = staging.store
        self._most_passes = settings.max_iterations
        self._memory = memory
        if self._store.has_bounds:  # the least change can decide whether a bound is active
            tolerances = tolerances._replace(
                propagate=min(tolerances.propagate, _BOUNDED_PROPAGATE)
            )
        self._tolerances = tolerances
        self._is_monotone = settings.method == "dog-leg"
        self._shifted: dict[int, None] = {}  # variables that any pass has visited, if some were set
        self._kept_current: list[int] = []  # variables that move to their estimates in every pass

    def run(self, relinearize: int, expired: list[int], requested: list[int]) -> int:
        """Returns the count of iterations."""
        free_directions = self._memory.free_directions
        if self._staging.fixed_elsewhere:
            self._follow_fixed()
        while True:
            try:
                iterations = self._attempt(relinearize, expired, requested)
            except StartAgain:
                self._memory.free_directions = free_directions
                self.departure = NO_DEPARTURE
                self._shifted.clear()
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
        most = self._most_passes
        while self._step(events, relinearize, can_repeat=self._count + 1 < most, may_exchange=True):
            if self.departure.is_loose and self.departure.variables:
                self._must_settle = True
                raise start_again(self._store)
            if self._count >= most:
                self.is_settled = False
                break
            events = []
            self.has_iterated = True
            if self._count >= _SELECTIVE_PASSES:
                events = events_for(RELINEARIZE, self._visited())
            relinearize = FREE_MOVES | DUE
        is_stuck = not self.is_settled or (self._control and self._control.has_shortened)
        if is_stuck and self._store.has_equalities:  # the batch solver knows their curvature
            self._try_rescue()
        if self._control and self._control.is_uphill:  # the watchdog of Chamberlain et al. (1982)
            if self._is_monotone:  # even those passes diverged, and one alone cannot
                self._most_passes = 1
            self._is_monotone = self.is_settled = True
            raise start_again(self._store)
        if self._control and self._control.has_shortened:
            is_misfit = self._store.measures[AT.checked_cost] > GROSS_COST * counters[AT.checked]
            if is_misfit or not self.is_settled or self._count >= _CRAWLING_PASSES:
                self._try_rescue()
        if staging.placed and self._tolerances.component < 0 and self._count < most:
            # A value that is set can be far off, and no check covers priors or thin covariances.
            events = events_for(RELINEARIZE, list(self._shifted))
            self._step(events, FREE_MOVES | DUE, can_repeat=False)
        if self._store.has_equalities:
            linearized = self._store.views()[1].linearized[: counters[AT.linearized]]
            equalities.require_met(self._store, linearized.tolist())
        iterations = self._count
        if leave_last:
            events = self._departure_events(expired, requested)
            self._step(events, FREE_MOVES | DUE if requested else 0, can_repeat=False)
        return iterations

    def _visited(self) -> list[int]:
        """The variables whose steps the last pass computed."""
        visited = self._store.views()[1].visited_variables
        slots: list[int] = visited[: self._store.counters[AT.visited_variables]].tolist()
        return slots

    def _follow_fixed(self) -> None:
        from factree.incremental import relocation

        if jump := relocation.fixed_jump(self._store, self._staging.fixed_elsewhere):
            self._has_tried_relocation = True
            relocation.relocate(self._staging, jump)

    def _follow_common_jump(self) -> None:
        from factree.incremental import relocation

        if jump := relocation.common_jump(self._store):
            self._has_tried_relocation = True
            again = start_again(self._store)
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
            again = start_again(self._store)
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
        is_busy = work.task_queue.item(thread_pool.RECENT_LOAD) > _DEMAND_FOR_HELP
        if is_busy and not work.task_queue.item(thread_pool.WORKER_COUNT):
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
        if self._staging.placed:
            self._shifted.update(dict.fromkeys(self._visited()))
        if counters[AT.is_imprecise] or counters[AT.imprecise_cliques]:
            self._pivots = self._pivots or PivotReview(self._staging, self._memory)
            self._pivots.review(self._count)
        else:
            self._memory.free_directions = 0
        if status == layout.STEP_NOT_FINITE:
            raise cure_overflow(self._staging, counters[AT.culprit])
        if store.has_bounds and may_exchange and self._exchange_bounds():
            return True
        if not (counters[AT.misfits] or (self._control and self._control.is_uphill)):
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
        if self._exchanges > _MOST_EXCHANGES_EACH * len(self._store.blocks):
            return False
        if not exchange_bounds(*self._store.views(), self._exchanges > _FREE_EXCHANGES):
            return False
        self._exchanges += 1
        self._count = max(self._count - 1, 1)
        self._control = None
        return True

    def _recover(self, status: int) -> None:
        if status == layout.NOT_FINITE and self._withdraw_rescue:
            again = start_again(self._store)
            self._withdraw_rescue()
            self._withdraw_rescue = None
            raise again
        if status == layout.NOT_FINITE:
            raise cure_factors_not_finite(self._staging, self._kept_current)
        again = start_again(self._store)
        self._store.make_room(status)
        raise again
