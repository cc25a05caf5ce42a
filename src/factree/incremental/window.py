"""Which variables have fallen out of a fixed lag, and which have left."""

import bisect
import heapq
import math
from collections.abc import Iterable

_MOST_RUNS = 20_000


class Window:
    """A variable leaves when its stamp is more than `lag` behind the newest. Infinite ones stay."""

    def __init__(self, lag: float) -> None:
        self.lag = lag
        self.newest = -math.inf
        self.is_delayed = False  # while it is, nothing leaves
        self._stamps: dict[int, float] = {}  # by slot
        self._births: dict[int, int] = {}  # numbers in order of creation
        self._count = 0
        # A heap of a stamp, a birth and a slot. A later stamp is found when the entry comes up.
        self._queue: list[tuple[float, int, int]] = []
        self._overdue: set[int] = set()  # taken from the queue

    def stamp_of(self, slot: int) -> float:
        return self._stamps[slot]

    def is_permanent(self, slot: int) -> bool:
        return self._stamps.get(slot) == math.inf

    def expired(self, changed: dict[int, float]) -> list[int]:
        """The slots that would leave with these new stamps, oldest first."""
        if self.is_delayed:
            return []
        newest = self.newest
        for stamp in changed.values():
            if newest < stamp < math.inf:
                newest = stamp
        limit = newest - self.lag - 4 * math.ulp(newest)  # 3 * 0.1 is more than 0.3
        queue = self._queue
        stamps = self._stamps
        while queue and queue[0][0] < limit:
            _, birth, slot = queue[0]
            if self._births.get(slot) == birth:
                if stamps[slot] < limit:
                    self._overdue.add(slot)
                elif stamps[slot] < math.inf:
                    heapq.heapreplace(queue, (stamps[slot], birth, slot))
                    continue
            heapq.heappop(queue)
        slots = []
        for slot in self._overdue:
            if slot not in changed and stamps[slot] < limit:
                slots.append(slot)
        if len(slots) > 1:
            slots.sort(key=self._births.__getitem__)
            slots.sort(key=stamps.__getitem__)
        for slot, stamp in changed.items():
            if stamp < limit:
                slots.append(slot)
        return slots

    def advance(self, changed: dict[int, float], gone: list[int]) -> None:
        stamps = self._stamps
        overdue = self._overdue
        for slot, stamp in changed.items():
            if slot not in stamps:
                self._births[slot] = self._count = self._count + 1
            if stamp < stamps.get(slot, math.inf) or slot in overdue:
                if stamp < math.inf:
                    heapq.heappush(self._queue, (stamp, self._births[slot], slot))
                overdue.discard(slot)
            stamps[slot] = stamp
            if self.newest < stamp < math.inf:
                self.newest = stamp
        for slot in gone:
            overdue.discard(slot)
            self._births.pop(slot, None)
            stamps.pop(slot, None)


class IdRuns:
    """A set of ids, kept as runs of consecutive ones so that it stays small.

    Past a limit the lowest runs are joined, and the ids between them then count as members.
    """

    def __init__(self, bounds: Iterable[int] = ()) -> None:
        self.bounds = list(bounds)  # each run's first id, then one past its last

    def __contains__(self, label: int) -> bool:
        return bisect.bisect_right(self.bounds, label) % 2 == 1

    def add(self, label: int) -> None:
        bounds = self.bounds
        if bounds and bounds[-1] == label:
            bounds[-1] += 1
        elif (at := bisect.bisect_right(bounds, label)) % 2 == 0:
            joins_lower = at > 0 and bounds[at - 1] == label
            joins_upper = at < len(bounds) and bounds[at] == label + 1
            own = [label] * (not joins_lower) + [label + 1] * (not joins_upper)
            bounds[at - joins_lower : at + joins_upper] = own
            if len(bounds) > 2 * _MOST_RUNS:
                del bounds[1 : _MOST_RUNS + 1]
