"""Runs one kernel on several threads, which claim its numbered tasks in order.

The caller works too and never waits for a helper to arrive, so a busy machine only makes the job
serial. No result may depend on which thread ran a task.
"""

import atexit
import contextvars
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from factree.runtime import host
from factree.runtime.kernel import inline
from factree.runtime.library import give_way
from factree.runtime.simd import INTEGER, Code, intrinsic

T = TypeVar("T")

# The busy two on separate cache lines.
_CLAIMED = 0
_SEATED = 1
_FINISHED = 8

# Waking a sleeping thread takes as long as a phase of a small solve, so a helper stays awake for
# about a millisecond after each job.
LINGER_TURNS = 3000


class Crew(NamedTuple):
    """The first argument of a kernel that `run` shares out."""

    counters: NDArray[np.int64]
    latest_job: NDArray[np.int64]
    job: int  # 0 when the caller works alone
    is_helper: bool


@intrinsic(INTEGER)
def atomic_add(code: Code, span: Any, index: Any, amount: Any) -> Any:
    return code.builder.atomic_rmw("add", code.pointer(span, index), amount, "acq_rel")


@intrinsic(INTEGER)
def atomic_load(code: Code, span: Any, index: Any) -> Any:
    return code.builder.load_atomic(code.pointer(span, index), "acquire", 8)


@inline
def wait_until(counters: NDArray[np.int64], index: int, target: int) -> None:
    while atomic_load(counters, index) < target:
        give_way()


@inline
def first_task(crew: Crew) -> int:
    if crew.job and not crew.is_helper:
        # Announced from here, where the GIL is free, so that a helper takes it without sleeping.
        crew.latest_job[0] = crew.job
    task: int = atomic_add(crew.counters, _CLAIMED, 1)
    return task


@inline
def take_seat(crew: Crew) -> int:
    """A number below the count of threads that is this one's alone, to find its scratch by."""
    seat: int = atomic_add(crew.counters, _SEATED, 1)
    return seat


@inline
def next_task(crew: Crew) -> int:
    atomic_add(crew.counters, _FINISHED, 1)
    task: int = atomic_add(crew.counters, _CLAIMED, 1)
    return task


@inline
def leave(crew: Crew, task_count: int) -> None:
    if not crew.is_helper:
        wait_until(crew.counters, _FINISHED, task_count)
        return
    turns = 0
    while turns < LINGER_TURNS and atomic_load(crew.latest_job, 0) <= crew.job:
        give_way()
        turns += atomic_load(crew.counters, _FINISHED) >= task_count


class _Helpers:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self.numbers = itertools.count(1)
        self.latest_job = np.zeros(1, np.int64)
        self.threads: list[threading.Thread] = []

    def hire(self, count: int) -> None:
        while len(self.threads) < count:
            thread = threading.Thread(target=self._serve, name="factree helper", daemon=True)
            thread.start()
            self.threads.append(thread)

    def _serve(self) -> None:
        while (job := self.jobs.get()) is not None:
            job[0](*job[1])
            del job

    def dismiss(self) -> None:
        """No thread may be inside compiled code when the interpreter unloads it."""
        for _ in self.threads:
            self.jobs.put(None)
        for thread in self.threads:
            thread.join()
        self.threads.clear()


_helpers = _Helpers()
atexit.register(_helpers.dismiss)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]


def run(kernel: Callable[..., None], *args: Any, threads: int, keep: object = None) -> None:
    """Call `kernel(crew, *args)` on up to `threads` threads and return when its tasks are done.

    `keep` is whatever owns memory that the arguments name by address. It lives until the helpers
    have left, even if Ctrl-C unwinds the caller first.
    """
    counters = np.zeros(2 * _FINISHED, np.int64)
    job = 0
    if threads > 1 and not host.CHECK_BOUNDS:  # a helper that raised would leave us waiting
        _helpers.hire(threads - 1)
        job = next(_helpers.numbers)
        order = (kernel, (Crew(counters, _helpers.latest_job, job, True), *args), keep)
        for _ in range(threads - 1):
            _helpers.jobs.put(order)
    kernel(Crew(counters, _helpers.latest_job, job, False), *args)


def bound(kernel: Any, *args: Any, threads: int, keep: object = None) -> Callable[[], None]:
    """`run` for arguments that stay the same, so that later calls can skip Numba's dispatch.

    That holds the GIL for up to 70 microseconds, and the threads would take turns at it.
    """
    entry = kernel

    def call() -> None:
        nonlocal entry
        run(entry, *args, threads=threads, keep=keep)
        first, *others = kernel.overloads.values()
        entry = entry if others else first.entry_point

    return call


def each(function: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """`function` of each item. It should spend its time where the GIL is free, as NumPy does."""
    threads = min(threads, len(items))
    if threads <= 1:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    claims = itertools.count()
    endings = queue.SimpleQueue[BaseException | None]()

    def work() -> None:
        while (index := next(claims)) < len(items):
            try:
                results[index] = function(items[index])
                endings.put(None)
            except Exception as error:
                endings.put(error)

    _helpers.hire(threads - 1)
    for _ in range(threads - 1):
        _helpers.jobs.put((contextvars.copy_context().run, (work,)))  # with the caller's errstate
    _helpers.latest_job[0] = next(_helpers.numbers)
    work()
    for error in filter(None, [endings.get() for _ in items]):
        raise error
    return results
