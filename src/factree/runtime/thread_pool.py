"""The process's one thread pool, whose workers claim numbered tasks in order.

Work reaches it from Python, by `run` for a kernel and `map_items` for NumPy calls, or from inside
a serial kernel, by `submit`. The calling thread takes tasks too and never waits for a worker to
start, so a busy machine only makes the job serial. No result may depend on which thread ran a task.
"""

import atexit
import contextvars
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from factree.runtime import atomics, host
from factree.runtime.kernel import inline
from factree.runtime.libc import yield_core

T = TypeVar("T")

TaskQueue: TypeAlias = NDArray[np.int64]

# The words of a task queue. Those that threads spin on lie on separate cache lines.
_CLAIMED = 0
_SUBMITTED = 1
_THREADS_SEEN = 2
_BATCH_START = 3  # tasks are numbered through the queue's life, over all batches
BATCH_SIZE = 4
BATCH_ARGUMENT = 5
BATCH_PROGRESS = 8  # starts at 0, for tasks that wait for each other
_FINISHED = 16
IS_OPEN = 24  # set by the owner while it may submit
WORKER_COUNT = 25
RECENT_LOAD = 26  # the owner's measure of the work that it could have submitted

NO_TASK = -1

# Waking a sleeping thread takes as long as a phase of a small solve, so an idle worker spins for
# about a millisecond before it sleeps.
_IDLE_SPINS = 3000


def new_task_queue() -> TaskQueue:
    return np.zeros(32, np.int64)


class _ThreadPool:
    def __init__(self) -> None:
        self.job_numbers = itertools.count(1)
        self.latest_job = np.zeros(1, np.int64)  # a spinning worker leaves when this changes
        self._calls = SimpleQueue[Callable[[], object] | None]()
        self._threads: list[threading.Thread] = []

    def start(self, calls: Sequence[Callable[[], object]]) -> None:
        """Hand each call to a worker, and return at once."""
        while len(self._threads) < len(calls):
            thread = threading.Thread(target=self._work, name="factree worker", daemon=True)
            thread.start()
            self._threads.append(thread)
        for call in calls:
            self._calls.put(call)

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
            del call  # which would keep its arrays alive while this thread sleeps

    def shut_down(self) -> None:
        """No thread may be inside compiled code when the interpreter unloads it."""
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join()
        self._threads.clear()


_pool = _ThreadPool()
atexit.register(_pool.shut_down)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def map_items(function: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """`function` of each item. It should spend its time where the GIL is free, as NumPy does."""
    threads = min(threads, len(items))
    if threads <= 1:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    tasks = itertools.count()
    errors = SimpleQueue[Exception | None]()

    def work() -> None:
        while (task := next(tasks)) < len(items):
            try:
                results[task] = function(items[task])
                errors.put(None)
            except Exception as error:
                errors.put(error)

    contexts = [contextvars.copy_context() for _ in range(threads - 1)]  # with NumPy's errstate
    _pool.start([functools.partial(context.run, work) for context in contexts])
    _pool.latest_job[0] = next(_pool.job_numbers)
    work()
    for error in filter(None, [errors.get() for _ in items]):
        raise error
    return results


class Worker(NamedTuple):
    """A thread's handle on a job of `run`.

    The kernel loops from `first_task` by `next_task` while tasks are left, and then calls `join`.
    """

    queue: TaskQueue
    latest_job: NDArray[np.int64]
    job_number: int  # 0 when the caller works alone
    is_caller: bool


def run(kernel: Callable[..., None], *args: Any, threads: int, keep: object = None) -> None:
    """Call `kernel(worker, *args)` on up to `threads` threads and return when its tasks are done.

    `keep` is whatever owns memory that the arguments name by address. It lives until the workers
    have left, even if Ctrl-C unwinds the caller first.
    """
    queue = new_task_queue()
    job_number = 0
    if threads > 1 and not host.CHECK_BOUNDS:  # a worker that raised would leave us waiting
        job_number = next(_pool.job_numbers)
        worker = Worker(queue, _pool.latest_job, job_number, False)
        _pool.start([lambda _keep=keep: kernel(worker, *args)] * (threads - 1))
    kernel(Worker(queue, _pool.latest_job, job_number, True), *args)


@inline
def thread_index(worker: Worker) -> int:
    """A number below the count of threads, to find this one's scratch by. Call it only once."""
    index: int = atomics.fetch_add(worker.queue, _THREADS_SEEN, 1)
    return index


@inline
def complete(queue: TaskQueue) -> None:
    """Count one claimed task as done."""
    atomics.fetch_add(queue, _FINISHED, 1)


@inline
def first_task(worker: Worker) -> int:
    if worker.job_number and worker.is_caller:
        # Announced from here, where the GIL is free, so that a worker takes it without sleeping.
        worker.latest_job[0] = worker.job_number
    task: int = atomics.fetch_add(worker.queue, _CLAIMED, 1)
    return task


@inline
def next_task(worker: Worker) -> int:
    complete(worker.queue)
    task: int = atomics.fetch_add(worker.queue, _CLAIMED, 1)
    return task


@inline
def join(worker: Worker, task_count: int) -> None:
    """The caller waits until all tasks are done. The other threads spin a while for a new job."""
    if worker.is_caller:
        atomics.wait_until(worker.queue, _FINISHED, task_count)
        return
    spins = 0
    while spins < _IDLE_SPINS and atomics.load(worker.latest_job, 0) <= worker.job_number:
        yield_core()
        spins += atomics.load(worker.queue, _FINISHED) >= task_count


def attach_workers(queue: TaskQueue, serve: Callable[[], object], threads: int) -> None:
    """Have `threads - 1` workers run `serve`, a kernel that loops over `wait_for_task`.

    The queue outlives its owner's calls, so the workers need not return to Python between them.
    """
    queue[WORKER_COUNT] = threads - 1
    if not host.CHECK_BOUNDS:
        _pool.start([serve] * (threads - 1))


@inline
def submit(queue: TaskQueue, argument: int, task_count: int) -> None:
    """Start a batch of tasks. The owner then claims them too, and ends with `wait_for_batch`."""
    queue[_BATCH_START] = queue[_SUBMITTED]
    queue[BATCH_SIZE] = task_count
    queue[BATCH_ARGUMENT] = argument
    queue[BATCH_PROGRESS] = 0
    atomics.fetch_add(queue, _SUBMITTED, task_count)


@inline
def claim(queue: TaskQueue) -> int:
    """The next task of the present batch, counted from 0, or NO_TASK."""
    while True:
        number = atomics.load(queue, _CLAIMED)
        if number >= atomics.load(queue, _SUBMITTED):
            return NO_TASK
        if atomics.compare_exchange(queue, _CLAIMED, number, number + 1) == number:
            task: int = number - queue[_BATCH_START]
            return task


@inline
def wait_for_batch(queue: TaskQueue) -> None:
    atomics.wait_until(queue, _FINISHED, queue[_SUBMITTED])


@inline
def wait_for_task(queue: TaskQueue) -> int:
    """For an attached worker: `claim`, or NO_TASK once the queue has been closed for a while."""
    spins = 0
    while spins < _IDLE_SPINS:
        task = claim(queue)
        if task != NO_TASK:
            return task
        yield_core()
        spins = 0 if atomics.load(queue, IS_OPEN) else spins + 1
    atomics.fetch_add(queue, WORKER_COUNT, -1)
    return NO_TASK
