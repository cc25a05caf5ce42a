"""Compiles programs for this machine and runs them on arrays."""

import ctypes
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.autodiff import callbacks, llvm
from factree.autodiff.program import Program
from factree.runtime import host, native, thread_pool
from factree.runtime.memory import address_of_array

# In vector operations: about 20 microseconds, against 2 that it takes to hand out a task.
_WORK_PER_TASK = 40_000
_MOST_TASKS = 256


@functools.cache
def emitter_version() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


class Compiled:
    """Code of the form that `autodiff/llvm.py` describes."""

    def __init__(self, address: int, work: int) -> None:
        self.address = address
        self.work = work  # vector operations for one group of LANES rows


class InPython(Compiled):
    """A Python function of the same three arguments."""

    def __init__(self, function: Callable[[int, int, int], None], cost_port: int) -> None:
        self.function = function
        self._entry = callbacks.entry_point(function, cost_port)
        super().__init__(ctypes.cast(self._entry, ctypes.c_void_p).value or 0, 0)


def compile_program(program: Program) -> Compiled:
    lanes = 1 if program.sequential else host.LANES
    address = native.address_of(
        f"{emitter_version()} {lanes} {program.listing()}",
        lambda name: [llvm.module_text(program, name, lanes)],
    )
    moved = sum(map(len, program.outputs)) + sum(node.op == "input" for node in program.nodes)
    return Compiled(address, 0 if program.sequential else len(program.nodes) + 8 * moved)


class Port(NamedTuple):
    """A float64 array that a program reads or writes.

    A 2-D array has a row for each row of the job, or one row that they all share. With `rows`
    (int32), row i of the job uses row rows[i]; in a flat array that is the row's first element.
    """

    array: NDArray[np.float64]
    rows: NDArray[np.int32] | None = None


def argument_table(ports: Sequence[Port], rows: NDArray[np.int32] | None = None) -> list[int]:
    """The table that generated code reads, as `autodiff/llvm.py` describes it."""
    address = address_of_array
    entries = [0 if rows is None else address(rows)]
    for array, index in ports:
        stride = 1 if array.ndim == 1 else 0 if len(array) == 1 else array.strides[0] // 8
        entries += (address(array), stride, 0 if index is None else address(index))
    return entries


class Launch:
    """Compiled programs bound to their arrays, ready to run any number of times."""

    def __init__(self) -> None:
        self._calls: list[tuple[int, int, int, int]] = []
        self._python_calls: list[Callable[[], None]] = []
        self._owners: list[Any] = []
        self._table: NDArray[np.int64] | None = None
        self._work = 0

    def add(self, code: Compiled, ports: Sequence[Port], rows: NDArray[np.int32] | int) -> "Launch":
        """Include a program over the listed rows, or over that many from the first."""
        count, listed = (rows, None) if isinstance(rows, int) else (len(rows), rows)
        arguments = np.array(argument_table(ports, listed), np.int64)
        self._owners.append((arguments, ports, rows))
        address = address_of_array(arguments)
        if isinstance(code, InPython):  # called directly, so that its exceptions are the caller's
            if count:
                self._python_calls.append(functools.partial(code.function, address, 0, count))
            return self
        groups = -(-count // host.LANES)
        tasks = max(1, min(groups * code.work // _WORK_PER_TASK, _MOST_TASKS))
        step = max(1, -(-groups // tasks)) * host.LANES
        self._calls += [
            (code.address, address, begin, min(begin + step, count))
            for begin in range(0, count, step)
        ]
        self._work += groups * code.work
        self._table = None
        return self

    def run(self, threads: int = 1) -> None:
        for call in self._python_calls:
            call()
        if self._table is None:
            self._table = np.array(self._calls, np.int64).reshape(-1, 4)
        if threads == 1 or self._work < 4 * _WORK_PER_TASK:
            native.run_calls_alone(self._table)
        else:
            threads = min(threads, self._work // (2 * _WORK_PER_TASK))
            thread_pool.run(native.run_calls, self._table, threads=threads, keep=self)
