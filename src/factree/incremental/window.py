"""Which variables have fallen out of a fixed lag."""

import heapq
import math


class Window:
    """A variable leaves when its stamp is more than `lag` behind the newest. Infinite ones stay."""

    def __init__(self, lag: float) -> None:
        self.lag, self.newest = lag, -math.inf
        # A stamp, a number in order of creation and a slot. Those not in `_current` are void.
        self._queue: list[tuple[float, int, int]] = []
        self._current: dict[int, tuple[float, int, int]] = {}
        self._count = 0

    def stamp_of(self, slot: int) -> float:
        return self._current[slot][0]

    def expired(self, changed: dict[int, float]) -> list[int]:
        """The slots that would leave with these new stamps, oldest first. It changes nothing."""
        newest, queue, found = self.newest, self._queue, []
        for stamp in changed.values():
            newest = stamp if newest < stamp < math.inf else newest
        limit = newest - self.lag - 4 * math.ulp(newest)  # 3 * 0.1 is more than 0.3
        places = [0]
        for place in places:  # walk the heap's top without popping it
            if place < len(queue) and (entry := queue[place])[0] < limit:
                if entry[2] not in changed and self._current.get(entry[2]) is entry:
                    found.append(entry)
                places += 2 * place + 1, 2 * place + 2
        found.sort()
        slots = [entry[2] for entry in found]
        for slot, stamp in changed.items():
            if stamp < limit:
                slots.append(slot)
        return slots

    def advance(self, changed: dict[int, float], gone: list[int]) -> None:
        queue, current = self._queue, self._current
        for slot, stamp in changed.items():
            self._count += 1
            birth = current[slot][1] if slot in current else self._count
            current[slot] = entry = stamp, birth, slot
            if stamp < math.inf:
                self.newest = max(self.newest, stamp)
                heapq.heappush(queue, entry)
        for slot in gone:
            current.pop(slot, None)
        while queue and current.get(queue[0][2]) is not queue[0]:
            heapq.heappop(queue)
