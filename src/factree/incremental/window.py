"""Which variables have fallen out of a fixed lag."""

import bisect
import math


class Window:
    """A variable leaves when its stamp is more than `lag` behind the newest. Infinite ones stay."""

    def __init__(self, lag: float) -> None:
        self.lag, self.newest = lag, -math.inf
        # A stamp, a number in order of creation and a slot, sorted. Void if not in `_current`.
        self._queue: list[tuple[float, int, int]] = []
        self._current: dict[int, tuple[float, int, int]] = {}
        self._count = 0

    def stamp_of(self, slot: int) -> float:
        return self._current[slot][0]

    def expired(self, changed: dict[int, float]) -> list[int]:
        """The slots that would leave with these new stamps, oldest first. It changes nothing."""
        newest, slots = self.newest, []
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
        queue, current, void = self._queue, self._current, 0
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
