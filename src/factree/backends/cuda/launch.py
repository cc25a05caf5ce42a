"""Compiles programs for the GPU and runs them on its arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np

from factree.autodiff.program import Program
from factree.backends.cuda.source import kernel_text

Array: TypeAlias = Any
"""A CuPy array."""

_THREADS_PER_BLOCK = 128


@functools.lru_cache(maxsize=512)
def kernel_of(make: Callable[..., Program], *arguments: Any) -> Any:
    """The kernel of `make(*arguments)`. CuPy keeps the machine code on disk, by its source."""
    kernel = cupy.RawKernel(kernel_text(make(*arguments)), "run")
    kernel.compile()
    return kernel


def dot(left: Array, right: Array) -> float:
    return float((left * right).sum())


class Port(NamedTuple):
    """A 2-D float64 array with any strides. `rows` and a single row are as on the CPU."""

    array: Array
    rows: Array | None = None

    def table_entries(self) -> list[int]:
        row_stride, column_stride = (stride // 8 for stride in self.array.strides)
        index = 0 if self.rows is None else self.rows.data.ptr
        return [self.array.data.ptr, row_stride if len(self.array) > 1 else 0, column_stride, index]


class Launch:
    """Kernels bound to their arrays, ready to run in turn any number of times."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []
        self._owners: list[Sequence[Port]] = []

    def add(self, kernel: Any, ports: Sequence[Port], count: int) -> "Launch":
        entries = [entry for port in ports for entry in port.table_entries()]
        arguments = cupy.asarray(np.array(entries, np.int64)), np.int64(count)
        self._owners.append(ports)
        return self.call(
            kernel, (-(-count // _THREADS_PER_BLOCK),), (_THREADS_PER_BLOCK,), arguments
        )

    def call(self, function: Callable[..., object], *arguments: Any) -> "Launch":
        self._calls.append(functools.partial(function, *arguments))
        return self

    def run(self) -> None:
        for call in self._calls:
            call()
