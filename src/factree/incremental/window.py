"""Which variables have fallen out of a fixed lag."""

import heapq
import math


class Window:
    """A variable leaves when its stamp is more than `lag` behind the newest. Infinite ones stay."""

    def __init__(self, lag: float) -> None:
        self.lag, self.newest = lag, -math.inf
        self.stamps: dict[int, float] = {}  # by slot, in order of creation
        self._births: dict[int, int] = {}
        self._queue: list[tuple[float, int, int]] = []
        self._count = 0

    def expired(self, changed: dict[int, float]) -> list[int]:
        """The slots that would leave with these new stamps, oldest first. It changes nothing."""
        newest = max([self.newest, *(stamp for stamp in changed.values() if stamp < math.inf)])
        limit = newest - self.lag - 4 * math.ulp(newest)  # 3 * 0.1 is more than 0.3
        found, open_places = [], [0]
        while open_places:  # walk the heap's top without popping it
            place = open_places.pop()
            if place < len(self._queue) and self._queue[place][0] < limit:
                stamp, birth, slot = entry = self._queue[place]
                if slot not in changed and (self.stamps.get(slot), self._births.get(slot)) == (
                    stamp,
                    birth,
                ):
                    found.append(entry)
                open_places += 2 * place + 1, 2 * place + 2
        late = [slot for slot, stamp in changed.items() if stamp < limit]
        return list(dict.fromkeys([slot for *_, slot in sorted(found)] + late))

    def advance(self, changed: dict[int, float], gone: list[int]) -> None:
        for slot, stamp in changed.items():
            if slot not in self.stamps:
                self._births[slot], self._count = self._count, self._count + 1
            self.stamps[slot] = stamp
            if stamp < math.inf:
                self.newest = max(self.newest, stamp)
                heapq.heappush(self._queue, (stamp, self._births[slot], slot))
        for slot in gone:
            self.stamps.pop(slot, None)
            self._births.pop(slot, None)
        queue = self._queue
        while (
            queue and (self.stamps.get(queue[0][2]), self._births.get(queue[0][2])) != queue[0][:2]
        ):
            heapq.heappop(queue)
