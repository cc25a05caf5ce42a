"""Passes over long arrays, shared between threads in slices that do not depend on their count.

One core gets only a small part of a large machine's memory bandwidth.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from factree.linear import records
from factree.runtime import thread_pool
from factree.runtime.arrays import Floats

T = TypeVar("T")

_SLICE = 1 << 18  # entries: each takes far longer than a thread takes to wake


def aligned_zeros(*shape: int) -> Floats:
    """They start on a cache line, since a vector that straddles two costs two loads."""
    count = math.prod(shape)
    memory = np.zeros(count + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + count].reshape(shape)


def in_slices(function: Callable[..., T], *arrays: NDArray[Any], threads: int) -> list[T]:
    """The results of `function` on the same slice of each array, for each slice in order."""
    if len(arrays[0]) <= _SLICE:
        return [function(*arrays)]
    starts = range(0, len(arrays[0]), _SLICE)
    return thread_pool.map_items(
        lambda at: function(*(a[at : at + _SLICE] for a in arrays)), starts, threads
    )


def copy(target: Floats, source: Floats, threads: int) -> Floats:
    """Ctrl-C does not leave it half done."""
    if len(target) <= _SLICE:
        target[:] = source
        return target
    try:
        in_slices(np.copyto, target, source, threads=threads)
    except KeyboardInterrupt:
        target[:] = source
        raise
    return target


def dot(left: Floats, right: Floats, threads: int) -> float:
    return sum(in_slices(records.dot, left, right, threads=threads))


def take(table: NDArray[Any], rows: NDArray[Any], threads: int) -> NDArray[Any]:
    """`table[rows]`, for rows that are known to be in range, or -1."""
    taken = np.empty((len(rows), *table.shape[1:]), table.dtype)
    in_slices(lambda some, out: table.take(some, 0, out, "wrap"), rows, taken, threads=threads)
    return taken


def sum_of_rows(matrix: Floats, threads: int) -> Floats:
    total = np.empty(matrix.shape[1])
    width = _SLICE // len(matrix)
    parts = [slice(at, at + width) for at in range(0, len(total), width)]
    thread_pool.map_items(lambda part: matrix[:, part].sum(axis=0, out=total[part]), parts, threads)
    return total
