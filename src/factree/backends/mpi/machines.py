"""What the ranks' machines have, and what each rank may take of it."""

import math
import os
import socket

import numpy as np

from factree.backends.mpi.ranks import Ranks
from factree.backends.mpi.routes import all_distinct
from factree.linear.schur.processes import Processes, T
from factree.runtime import host
from factree.runtime.arrays import Floats, Indices


def threads_for(ranks: Ranks, asked: int | None) -> int:
    """By default the ranks that may run on the same cores divide them, and a CPU quota."""
    machine = socket.gethostname()
    cores = host.cores()
    on_machine = [own for other, own in ranks.gather((machine, cores)) if other == machine]
    if asked is not None or os.environ.get("FACTREE_THREADS"):
        return host.thread_count(asked)
    sharers = sum(not cores.isdisjoint(own) for own in on_machine)
    share = min(len(cores) // sharers, math.ceil(host.cpu_quota()) // len(on_machine))
    return min(max(share, 1), host.thread_count())


class RankProcesses(Processes):
    def __init__(self, ranks: Ranks, threads: int = 1) -> None:
        # A span's sums are of all the cameras, and so do not shrink with a rank's share.
        self.most_spans = min(
            max(Processes.most_spans // ranks.size, 4 * threads), Processes.most_spans
        )
        self._ranks = ranks
        machines = ranks.gather(socket.gethostname())
        self._memory = min(ranks.gather(host.memory_bytes(machines.count(machines[ranks.rank]))))

    def add_up(self, numbers: Floats) -> Floats:
        return self._ranks.add_up(numbers)

    def total(self, number: float) -> float:
        return self._ranks.total(number)

    def gather(self, item: T) -> list[T]:
        return self._ranks.gather(item)

    def memory_bytes(self) -> int:
        return self._memory

    def all_pairs(self, pairs: Indices | None, most: int) -> Indices | None:
        if self.total(pairs is None) or pairs is None:
            return None
        found = all_distinct(self._ranks, pairs.view(np.uint64).ravel(), most)
        return None if found is None else found.view(np.int32).reshape(-1, 2)
