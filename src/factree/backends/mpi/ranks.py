"""The collectives of an MPI communicator, arranged so that its ranks fail together.

Before each collective, all ranks sum a few flags. A rank that has failed joins that sum in place of
whatever the others were about to do, and so they learn of it and nobody waits.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from factree.errors import FactreeError, RankError, VariableTypeError, out_of_memory
from factree.runtime.arrays import Floats

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise RankError(
        f"Solving on MPI needs mpi4py and an MPI library ({str(error).splitlines()[0]}). Install "
        "mpi4py and, on a machine with no MPI of its own, mpich."
    ) from error

T = TypeVar("T")

_NUMBERS_AT_ONCE = 1 << 21  # MPI takes scratch as large as what it sums
_EAGER_SECONDS = 0.005
_NAP_SECONDS = 0.0002
_LABELS = 1021  # so few that sums of their squares are exact


def _wait(request: MPI.Request, eager_seconds: float = np.inf) -> None:
    """MPI's own wait spins, and would starve a rank that shares the core and still has work."""
    began = time.perf_counter()
    while not request.Test():
        if sys.platform == "win32" or time.perf_counter() - began > eager_seconds:
            time.sleep(_NAP_SECONDS)
        else:
            os.sched_yield()


def _for_others(error: BaseException, rank: int) -> BaseException:
    """What the other ranks raise. It is pickled, which an exception of the user's may not allow."""
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt()
    if isinstance(error, FactreeError):
        return type(error)(str(error))
    if isinstance(error, MemoryError):
        return out_of_memory(f"Rank {rank}", error)
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename and str(error.filename))
    return RankError(f"Rank {rank} failed with {type(error).__name__}: {error}".rstrip(": "))


class Ranks:
    """All ranks call each method, in one order, and inside `together`."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self.have_failed = False
        """Whether all ranks know of a failure. Clear it on all of them to carry on."""
        self._was_interrupted = False
        self._depth = 0

    @classmethod
    def of(cls, comm: object) -> "Ranks":
        if isinstance(comm, Ranks):
            return comm
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise VariableTypeError(
                f"comm must be a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r:.60}."
            )
        return cls(comm)

    @classmethod
    def world(cls) -> "Ranks":
        started = os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")
        if MPI.COMM_WORLD.size == 1 and started not in (None, "1"):
            raise RankError(
                f"{started} processes were started, but each is alone: the launcher is not that "
                f"of {MPI.get_vendor()[0]}, which mpi4py loaded."
            )
        return cls(MPI.COMM_WORLD)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If any rank raises an exception in the block, or gets Ctrl-C, then all raise one."""
        self.have_failed &= self._depth > 0
        self._depth += 1
        try:
            with self._deferring_interrupts():
                try:
                    yield
                except BaseException as error:
                    if not self.have_failed:
                        self._agree(failure=_for_others(error, self.rank))
                    raise
                self._agree()
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Ctrl-C could otherwise come between the flags and the collective that they announce."""
        is_main = threading.current_thread() is threading.main_thread()
        if not (is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
            yield
            return
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "_was_interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _agree(
        self, label: int = 0, number: float = 0.0, failure: BaseException | None = None
    ) -> float:
        """Returns the sum of `number`. `label` says what comes next, and must be one on all."""
        label %= _LABELS
        sums = np.array(
            [failure is not None, self._was_interrupted, label, label**2, number], float
        )
        _wait(self._comm.Iallreduce(MPI.IN_PLACE, sums), _EAGER_SECONDS)
        failures, interrupts, labels, squares, total = sums.tolist()
        self.have_failed = bool(failures or interrupts or labels**2 != self.size * squares)
        if failures:
            first = next(filter(None, self._comm.allgather(failure)))
            if failure is None:
                raise first
        elif interrupts:
            self._was_interrupted = False
            raise KeyboardInterrupt
        elif self.have_failed:
            raise RankError(
                "The ranks are out of step. All must make the same calls, with the same versions "
                "of factree and its libraries, on processors of one kind."
            )
        return float(total)

    def total(self, number: float) -> float:
        return self._agree(1, number)

    def add_up(self, numbers: Floats) -> Floats:
        """In place, on a flat and contiguous array."""
        self._agree(5 + len(numbers))
        for first in range(0, len(numbers), _NUMBERS_AT_ONCE):
            _wait(self._comm.Iallreduce(MPI.IN_PLACE, numbers[first : first + _NUMBERS_AT_ONCE]))
        return numbers

    def gather(self, item: T) -> list[T]:
        """Every rank's item, which is plain data."""
        self._agree(2)
        return self._comm.allgather(item)

    def from_rank(self, rank: int, item: T) -> T:
        self._agree(3)
        found: T = self._comm.bcast(item, rank)
        return found

    def swap_counts(self, counts: NDArray[np.intp]) -> NDArray[np.intp]:
        """From how much goes to each rank, how much comes from each."""
        ones = np.ones(self.size, np.intp)
        return self.exchange(counts, ones, ones)

    def exchange(
        self, rows: NDArray[Any], sent: NDArray[np.intp], received: NDArray[np.intp]
    ) -> NDArray[Any]:
        """Send so many rows to each rank in turn, and return those that come, in rank order."""
        rows = np.ascontiguousarray(rows)
        arrived = np.empty((received.sum(), *rows.shape[1:]), rows.dtype)
        width = rows.itemsize * int(np.prod(rows.shape[1:]))
        self._agree(4 + width)
        row = MPI.BYTE.Create_contiguous(width).Commit()
        outgoing, incoming = (
            (array.reshape(-1).view(np.uint8), counts.tolist(), row)
            for array, counts in ((rows, sent), (arrived, received))
        )
        _wait(self._comm.Ialltoallv(outgoing, incoming))
        row.Free()
        return arrived
