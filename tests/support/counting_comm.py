"""A communicator that measures what passes through it."""

import pickle

import numpy as np
from mpi4py import MPI


class CountingComm(MPI.Intracomm):
    """`bytes` is what this rank has handed to the collectives that factree uses."""

    bytes = calls = 0

    def _count(self, size):
        self.bytes = self.bytes + int(size)
        self.calls = self.calls + 1

    def Iallreduce(self, source, numbers):  # noqa: N802
        self._count(numbers.nbytes)
        return super().Iallreduce(source, numbers)

    def Ialltoallv(self, outgoing, incoming):  # noqa: N802
        self._count(np.size(outgoing[0]))
        return super().Ialltoallv(outgoing, incoming)

    def allgather(self, item):
        self._count(len(pickle.dumps(item)))
        return super().allgather(item)

    def bcast(self, item, root):
        self._count(len(pickle.dumps(item)))
        return super().bcast(item, root)
