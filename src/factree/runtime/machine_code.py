"""Loads object code into this process, from the cache if that has it."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from factree.runtime import cache, host

if sys.platform == "win32":
    _C_FUNCTIONS = {
        "factree_yield": ctypes.windll.kernel32.SwitchToThread,
        "factree_atof": ctypes.cdll.ucrtbase.atof,
    }
else:
    _C_FUNCTIONS = {
        "factree_yield": ctypes.CDLL(None).sched_yield,
        "factree_atof": ctypes.CDLL(None).atof,
    }

# All that the entry of a kernel calls.
PYTHON_SYMBOLS = (
    "PyErr_Occurred",
    "PyErr_SetString",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyExc_IndexError",
    "PyFloat_AsDouble",
    "PyLong_AsLongLong",
    "PyLong_AsUnsignedLongLongMask",
    "PyBool_FromLong",
    "PyObject_CallObject",
    "PyObject_IsTrue",
    "PyObject_RichCompareBool",
    "Py_BuildValue",
    "Py_DecRef",
)

_lock = threading.RLock()
_addresses: dict[str, int] = {}


def target_machine(opt: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(host.CPU_NAME, host.CPU_FEATURES, opt=opt, jit=True)


@functools.cache
def _engine() -> Any:
    symbols = _C_FUNCTIONS | {name: ctypes.pythonapi[name] for name in PYTHON_SYMBOLS}
    for name, symbol in symbols.items():
        llvm.add_symbol(name, ctypes.cast(symbol, ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(opt=0))


def address_of(name: str, emit: Callable[[], bytes]) -> int:
    """Of the function `name`, which must determine the object code that `emit` would give."""
    with _lock:
        if name not in _addresses:
            code = cache.load(name)
            if code is None:
                code = emit()
                cache.store(name, code)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
        return _addresses[name]
