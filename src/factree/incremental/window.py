"""Which variables have fallen out of a fixed lag, and which have left."""

import bisect
import math
from collections.abc import Iterable

_MOST_RUNS = 20_000


class Window:
    """A variable leaves when its stamp is more than `lag` behind the newest. Infinite ones stay."""

    def __init__(self, lag: float) -> None:
        self.lag = lag
        self.newest = -math.inf
        # A stamp, a number in order of creation and a slot, sorted. Void if not in `_current`.
        self._queue: list[tuple[float, int, int]] = []
        self._current: dict[int, tuple[float, int, int]] = {}
        self._count = 0

    def stamp_of(self, slot: int) -> float:
        return self._current[slot][0]

    def expired(self, changed: dict[int, float]) -> list[int]:
        """The slots that would leave with these new stamps, oldest first. It changes nothing."""
        newest = self.newest
        slots = []
        for stamp in changed.values():
            if newest < stamp < math.inf:
                newest = stamp
        limit = newest - self.lag - 4 * math.ulp(newest)  # 3 * 0.1 is more than 0.3
        for entry in self._queue:
            if not entry[0] < limit:
                break
            if (slot := entry[2]) not in changed and self._current.get(slot) is entry:
                slots.append(slot)
        for slot in changed:
            if changed[slot] < limit:
                slots.append(slot)
        return slots

    def advance(self, changed: dict[int, float], gone: list[int]) -> None:
        queue = self._queue
        current = self._current
        void = 0
        for slot, stamp in changed.items():
            self._count += 1
            birth = current[slot][1] if slot in current else self._count
            current[slot] = entry = stamp, birth, slot
            if self.newest < stamp < math.inf:
                self.newest = stamp
                queue.append(entry)
            elif stamp < math.inf:
                bisect.insort(queue, entry)
        for slot in gone:
            current.pop(slot, None)
        for entry in queue:
            if current.get(entry[2]) is entry:
                break
            void += 1
        del queue[:void]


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
