"""Answers pivots that have lost their precision by going to QR, which holds just the unmeasured."""

from factree.incremental import observability, snapshot
from factree.incremental.detach import (
    TEST_RANK,
    TOUCH,
)
from factree.incremental.memory import Memory
from factree.incremental.recovery import start_again
from factree.incremental.staging import Staging, events_for
from factree.incremental.store import AT

# The floor under QR's pivots, while there are free directions, is searched for in these steps.
_HIGHEST_LEAST_PIVOT = 1e-10
_LEAST_PIVOT_RATIO = 1e4
_MOST_SEARCHES = 6


class PivotReview:
    """For one update."""

    def __init__(self, staging: Staging, memory: Memory) -> None:
        self._staging = staging
        self._memory = memory
        self._has_retested = False
        self._searches = 0
        self._free_directions: dict[int, int] = {}  # as diagnosed, by the number of the pass

    def review(self, pass_number: int) -> None:
        """Raises `StartAgain` if the update must be done otherwise."""
        staging = self._staging
        store = staging.store
        memory = self._memory
        if staging.loosened and not self._has_retested:
            self._has_retested = True
            staging.events += events_for(TEST_RANK, staging.loosened)
            raise start_again(store)
        if not memory.is_root_form:
            memory.is_root_form = True
            again = start_again(store)
            staging.events += events_for(TOUCH, snapshot.live_variables(store).tolist())
            raise again
        held = store.counters[AT.held_pivots]
        is_first = pass_number == 1
        if pass_number not in self._free_directions and (
            (is_first and staging.loosened)
            or (memory.free_directions and held != memory.free_directions)
            or not observability.are_determined_by_new_factors(
                store, list(staging.added.values()) if is_first else []
            )
        ):
            count = observability.count_free_directions(store, may_refuse=is_first)
            self._free_directions[pass_number] = count
        memory.free_directions = self._free_directions.get(pass_number, memory.free_directions)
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
            raise start_again(store)
