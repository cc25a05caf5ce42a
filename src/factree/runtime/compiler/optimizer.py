"""Optimises LLVM modules and emits their object code, several of them in processes of their own.

Threads would not help, since llvmlite has one lock around all of LLVM.
"""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llvmlite.binding as llvm

from factree.runtime import ahead, machine_code


def object_code(module: Any) -> bytes:
    """What has the linkage "linkonce_odr" stays inside the object.

    Were that internal from the start, LLVM would inline each function that has one caller, and
    optimise it a second time.
    """
    machine = machine_code.target_machine(opt=2)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_interleaving = False  # most loops are short
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    for value in (*module.functions, *module.global_variables):
        if value.linkage == llvm.Linkage.linkonce_odr:
            value.linkage = "internal"
        if value.is_declaration and value.name.startswith(("numba_", "NRT_")):
            raise TypeError(f"Kernels cannot use {value.name}, of Numba's own runtime.")
    code: bytes = machine.emit_object(module)
    return code


def serve() -> None:
    """The main function of a helper."""
    sys.stdout.buffer.write(object_code(llvm.parse_bitcode(sys.stdin.buffer.read())))


def _in_helper(bitcode: bytes) -> bytes | None:
    with contextlib.suppress(OSError), ahead.start_helper(__name__) as helper:
        code, _ = helper.communicate(bitcode)
        return code if helper.returncode == 0 else None
    return None


def all_object_code(modules: list[Any]) -> list[bytes]:
    """The same bytes, wherever each module is compiled."""
    bitcodes = [module.as_bitcode() for module in modules]
    count = min(ahead.helper_count(), len(modules) - 1)
    with ThreadPoolExecutor(max(count, 1)) as threads:
        futures = {code: threads.submit(_in_helper, code) for code in bitcodes[:-1] if count > 0}

        def compiled(bitcode: bytes) -> bytes:
            future = futures.get(bitcode)
            code = None if future is None or future.cancel() else future.result()
            return code or object_code(llvm.parse_bitcode(bitcode))

        # The helpers work from the front, and this process from the back.
        return list(map(compiled, reversed(bitcodes)))
