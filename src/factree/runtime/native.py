"""Turns generated LLVM text into machine code, and runs that code over ranges of rows."""

import hashlib
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from factree.runtime import machine_code, thread_pool
from factree.runtime.kernel import kernel, subroutine
from factree.runtime.memory import address_of_span, stack_words, words_at
from factree.runtime.simd import NOTHING, Code, intrinsic

# Past this, scheduling and allocating registers take seconds, and grow faster than the code.
# Without them it runs at a third of the speed, which a wide factor's Hessian far outweighs.
_MOST_LINES_OPTIMIZED = 30_000


def address_of(identity: str, write_modules: Callable[[str], list[str]]) -> int:
    """The address of a function, compiled unless the cache has it.

    `identity` must determine the code. `write_modules(name)` gives the LLVM text of modules, of
    which one defines `name`.
    """
    name = "traced_" + hashlib.sha256(identity.encode()).hexdigest()[:32]

    def emit() -> list[bytes]:
        texts = write_modules(name)
        lines = sum(text.count("\n") for text in texts)
        machine = machine_code.target_machine(opt=int(lines <= _MOST_LINES_OPTIMIZED))
        module, *others = map(llvm.parse_assembly, texts)
        for other in others:
            module.link_in(other)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != name:
                value.linkage = "internal"  # all objects share one namespace
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        return [machine.emit_object(module)]

    return machine_code.address_of(name, emit)


@intrinsic(NOTHING)
def call_rows(code: Code, address: Any, arguments: Any, begin: Any, end: Any) -> None:
    """Run generated code on rows `begin` to `end`; `arguments` is the address of its table."""
    code.call(address, arguments, begin, end)


@subroutine
def call_on_row(address: int, first: Any, second: Any, third: Any, output: Any) -> None:
    """Run generated code that has three inputs and one output, on one row of each."""
    table = words_at(stack_words(13), 13)
    for word in range(len(table)):
        table[word] = 0
    for port, row in enumerate((first, second, third, output)):
        table[1 + 3 * port] = address_of_span(row)
    call_rows(address, address_of_span(table), 0, 1)


@kernel
def run_calls_alone(calls: NDArray[np.int64]) -> None:
    for at in range(0, len(calls), 4):
        call_rows(calls[at], calls[at + 1], calls[at + 2], calls[at + 3])


@kernel
def run_calls(worker: thread_pool.Worker, calls: NDArray[np.int64]) -> None:
    """Make each call in a table whose rows are the four arguments of `call_rows`."""
    count = len(calls) >> 2
    task = thread_pool.first_task(worker)
    while task < count:
        call_rows(calls[4 * task], calls[4 * task + 1], calls[4 * task + 2], calls[4 * task + 3])
        task = thread_pool.next_task(worker)
    thread_pool.join(worker, count)
