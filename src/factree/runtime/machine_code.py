"""Loads object code into this process, from the cache if that has it."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from factree.runtime import cache, host, signature

# What kernels may call in the C library, some of it where a processor lacks an instruction.
_C_SYMBOLS = (
    "atan2", "ceil", "cos", "cosh", "exp", "exp2", "expm1", "floor", "fma", "hypot", "log", "log10",
    "log1p", "log2", "memcpy", "memmove", "memset", "pow", "rint", "sin", "sinh", "tanh", "trunc",
)  # fmt: skip
# All that the entry of a kernel calls.
_PYTHON_SYMBOLS = (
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

_METH_VARARGS = 1
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))

_lock = threading.RLock()
_addresses: dict[str, int] = {}
_abandoned_engines: list[Any] = []  # which still own code


def target_machine(opt: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(host.TRIPLE)
    return target.create_target_machine(host.CPU_NAME, host.CPU_FEATURES, opt=opt, jit=True)


def imports(platform: str) -> dict[str, tuple[str | None, str]]:
    """For each outside symbol: its library, or None for the whole process, and its name there.

    LLVM would search for these itself, but it aborts if one is missing, and on Windows it could
    find the functions of an older C library that some other package has loaded.
    """
    library = "ucrtbase" if platform == "win32" else None
    found = {name: (library, name) for name in _C_SYMBOLS}
    found |= {name: ("python", name) for name in _PYTHON_SYMBOLS}
    found["factree_atof"] = library, "atof"
    if platform == "win32":
        found["factree_yield"] = "kernel32", "SwitchToThread"
        found["__chkstk"] = "ntdll", "__chkstk"  # probes a large stack frame
    else:
        found["factree_yield"] = None, "sched_yield"
    if platform == "darwin":
        found |= dict.fromkeys(["bzero", "__bzero"], (None, "bzero"))
        found["memset_pattern16"] = None, "memset_pattern16"
    return found


@functools.cache
def _library(name: str | None) -> ctypes.CDLL:
    return ctypes.pythonapi if name == "python" else ctypes.CDLL(name)


@functools.cache
def _engine() -> Any:
    for symbol, (library, name) in imports(sys.platform).items():
        llvm.add_symbol(symbol, ctypes.cast(_library(library)[name], ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(opt=0))


def address_of(name: str, emit: Callable[[], list[bytes]]) -> int:
    """Of the function `name`, which must determine the objects that `emit` would give."""
    with _lock:
        if name not in _addresses:
            objects = cache.load(name)
            if objects is None:
                objects = emit()
                cache.store(name, objects)
            engine = _engine()
            try:
                for code in objects:
                    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
            except BaseException:
                # After Ctrl-C it may have half of a kernel, and would abort at its next link.
                _abandoned_engines.append(engine)
                _engine.cache_clear()
                raise
            _addresses[name] = engine.get_function_address(name)
        return _addresses[name]


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def builtin(entry: int, args: tuple[Any, ...], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """The code of `compiler/entry.py` at an address, as a function of arguments like `args`."""
    definition = _MethodDefinition(b"kernel", entry, _METH_VARARGS)
    # The builtin keeps this tuple alive, and with it the definition.
    context = otherwise, *signature.checked_objects(args), definition
    function: Callable[..., Any] = _new_builtin(ctypes.addressof(definition), context, None)
    return function
