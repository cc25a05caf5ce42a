"""Divides the fronts into tasks for threads, and finds room for their updates.

A task is a run of whole fronts or, for a large front, a few of its strips. Every entry is computed
by the same operations whatever the division, so the count of threads does not change one bit.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.linear.front import STRIPS_AT_ONCE, strips, triangle_size
from factree.linear.plan import Fronts
from factree.runtime.arrays import NONE
from factree.runtime.kernel import inline, kernel

# In cycles, as `front_work` counts them.
_LEAST_TASK = 20_000
_LEAST_SHARED_JOB = 150_000
_LEAST_SPLIT_FRONT = 150_000
_TASKS_PER_THREAD = 6

_TASK = np.dtype(
    [
        ("first_front", np.int32),
        ("end_front", np.int32),
        ("first_strip", np.int32),
        ("end_strip", np.int32),  # NONE unless the front is split
        ("run", np.int32),  # the tasks of one split front share a run
        ("next_run", np.int32),  # the run that uses this one's updates
        ("waits_for", np.int32),  # how many tasks feed this run
        ("urgency", np.int64),  # minus the work from its start to the end of the root
    ],
    align=True,
)
_STATE = np.dtype(
    [
        ("work_below", np.int64),
        ("room", np.int64),  # what its subtree needs on the stack that holds its own update
        ("other_room", np.int64),
        ("start", np.int64),  # where that room starts
        ("other_start", np.int64),
        ("run", np.int64),
    ]
)
Tasks: TypeAlias = Annotated[NDArray[Any], _TASK]
_States: TypeAlias = Annotated[NDArray[Any], _STATE]


class Schedule(NamedTuple):
    tasks: Tasks  # in an order that can be run front to back
    threads: int
    storage_size: int


@inline
def _add_tasks(fronts: Fronts, front: int, tasks: Tasks, count: int, split: bool) -> int:
    """Start a run at `front`. Pivot strips and the others never share a task."""
    pivot_strips = strips(fronts[front].pivot_count)
    height = pivot_strips + strips(fronts[front].row_count)
    strip = 0
    run = count
    while strip < height:
        task = tasks[count]
        task.first_front = front
        task.end_front = front + 1
        task.run = run
        task.next_run = NONE
        task.waits_for = 0
        task.urgency = 0
        task.first_strip = strip
        strip = min(strip + STRIPS_AT_ONCE, pivot_strips if strip < pivot_strips else height)
        task.end_strip = strip if split else NONE
        strip = strip if split else height
        count += 1
    return count


@inline
def _divide(fronts: Fronts, state: _States, tasks: Tasks, grain: int) -> int:
    """Fronts with over `grain` work under them are *large*; the subtrees below them are tasks."""
    count = load = 0
    open_parent = NONE  # the large front that the last run feeds, while it may take more subtrees
    subtree_start = True
    for front in range(len(fronts)):
        entry = fronts[front]
        if state[front].work_below > grain:
            first = entry.first_child
            split = entry.work > _LEAST_SPLIT_FRONT
            if not split and first != NONE and state[first].work_below > grain:
                rest = state[front].work_below - state[first].work_below
                chain = tasks[state[first].run]
                if rest < _LEAST_TASK and chain.end_strip == NONE:  # too little to hand over
                    count = chain.run + 1
                    chain.end_front = front + 1
                    for joined in range(first + 1, front + 1):
                        state[joined].run = chain.run
                    subtree_start = True
                    open_parent = len(fronts)
                    continue
            state[front].run = count
            count = _add_tasks(fronts, front, tasks, count, split)
            subtree_start = True
            open_parent = len(fronts)
            continue
        if subtree_start:
            top = front
            while fronts[top].parent != NONE and state[fronts[top].parent].work_below <= grain:
                top = fronts[top].parent
            if count == 0 or fronts[top].parent != open_parent or load > grain >> 1:
                count = _add_tasks(fronts, front, tasks, count, False)
                load = 0
            open_parent = fronts[top].parent
        tasks[count - 1].end_front = front + 1
        state[front].run = count - 1
        load += entry.work
        subtree_start = entry.parent == open_parent
    return count


@inline
def _link(fronts: Fronts, state: _States, tasks: Tasks, count: int) -> None:
    for index in range(count - 1, -1, -1):
        task = tasks[index]
        parent = fronts[task.end_front - 1].parent
        for front in range(task.first_front, task.end_front):
            task.urgency -= fronts[front].work
        if parent != NONE:
            task.next_run = state[parent].run
            tasks[task.next_run].waits_for += 1
            task.urgency += tasks[task.next_run].urgency
    for index in range(count):
        tasks[index].waits_for = tasks[tasks[index].run].waits_for


@inline
def _stack_updates(fronts: Fronts, state: _States, base: int) -> int:
    """Give each update its place from `base` on. Returns the end.

    Parents and children alternate between two stacks, so that no update is ever moved. Siblings
    that one thread runs in turn share room; those of different tasks do not.
    """
    even_room = odd_room = 0
    for front in range(len(fronts)):
        entry = fronts[front]
        own = state[front]
        own.room = triangle_size(strips(entry.row_count))
        own.other_room = 0
        same = other = 0
        child = entry.first_child
        while child != NONE:
            below = state[child]
            below.start = other
            below.other_start = same
            own.other_room = max(own.other_room, other + below.room)
            own.room = max(own.room, same + below.other_room)
            child, size = fronts[child].next_sibling, triangle_size(strips(fronts[child].row_count))
            in_turn = below.run == own.run
            other += size if in_turn else below.room
            same += 0 if in_turn else below.other_room
        if entry.parent == NONE:
            own.start = even_room
            own.other_start = odd_room
            even_room = even_room + own.room
            odd_room = odd_room + own.other_room
    for front in range(len(fronts) - 1, -1, -1):
        entry = fronts[front]
        own = state[front]
        if entry.parent == NONE:
            own.start += base
            own.other_start += base + even_room
        else:
            own.start += state[entry.parent].other_start
            own.other_start += state[entry.parent].start
        entry.update = own.start
    return base + even_room + odd_room


@kernel
def _schedule(
    fronts: Fronts, state: _States, tasks: Tasks, grain: int, panel_size: int
) -> tuple[int, int]:
    for front in range(len(fronts)):
        state[front].work_below += fronts[front].work
        if fronts[front].parent != NONE:
            state[fronts[front].parent].work_below += state[front].work_below
    count = _divide(fronts, state, tasks, grain)
    _link(fronts, state, tasks, count)
    return count, _stack_updates(fronts, state, panel_size)


def schedule(fronts: Fronts, panel_size: int, threads: int) -> Schedule:
    """Also sets each front's `update`."""
    works = fronts["work"]
    total = int(works.sum())
    threads = max(1, min(threads, 2 * total // _LEAST_SHARED_JOB))
    grain = 2 * total if threads == 1 else max(total // (_TASKS_PER_THREAD * threads), _LEAST_TASK)
    # A split front of h strips costs far more than h * _LEAST_TASK / 8 cycles.
    tasks = np.empty(len(fronts) + min(8 * total // _LEAST_TASK, panel_size), _TASK)
    count, size = _schedule(fronts, np.zeros(len(fronts), _STATE), tasks, grain, panel_size)
    tasks = tasks[:count]
    return Schedule(tasks[np.argsort(tasks["urgency"], kind="stable")], threads, size)
