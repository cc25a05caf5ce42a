"""Python functions that stand in for generated code, and read and write the same table of ports."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Floats

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_caught: dict[int, BaseException] = {}  # the first in each thread, since its last `raise_caught`


def _array_at(
    address: int, kind: type[np.generic], shape: tuple[int, ...], strides: Any = None
) -> NDArray[Any]:
    interface = {"data": (address, False), "typestr": np.dtype(kind).str, "version": 3}
    described = interface | {"shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=described))


class Job:
    """The rows of one call, in the table that `autodiff/llvm.py` describes. There must be some."""

    def __init__(self, table: int, begin: int, end: int) -> None:
        self._table = table
        listed = _array_at(table, np.int64, (1,)).item()
        self._rows = (
            _array_at(listed, np.int32, (end,))[begin:] if listed else np.arange(begin, end)
        )

    def _port(self, port: int, width: int) -> tuple[Floats, NDArray[Any]]:
        address, stride, index = _array_at(self._table + 8 + 24 * port, np.int64, (3,)).tolist()
        rows = self._rows
        if index:
            rows = _array_at(index, np.int32, (int(rows.max()) + 1,))[rows]
        return _array_at(address, np.float64, (int(rows.max()) + 1, width), (8 * stride, 8)), rows

    def read(self, port: int, width: int) -> Floats:
        array, rows = self._port(port, width)
        values: Floats = array[rows]
        return values

    def write(self, port: int, values: Floats) -> None:
        array, rows = self._port(port, values.shape[1])
        array[rows] = values


def _answer(
    function: Callable[[int, int, int], None], cost_port: int, table: int, begin: int, end: int
) -> None:
    """No exception can pass through compiled code, so it is kept, and its rows get a cost of NaN.

    The other rows are found by bisection and evaluated, since undoing an update needs them.
    """
    try:
        function(table, begin, end)
    except BaseException as error:
        _caught.setdefault(threading.get_ident(), error)
        middle = (begin + end) // 2
        if not isinstance(error, Exception) and _caught[threading.get_ident()] is error:
            _answer(function, cost_port, table, begin, end)  # Ctrl-C is no fault of the rows
        elif middle > begin and isinstance(error, Exception):
            _answer(function, cost_port, table, begin, middle)
            _answer(function, cost_port, table, middle, end)
        else:
            Job(table, begin, end).write(cost_port, np.full((1, 1), np.nan))


@functools.cache
def _catch_on_entry() -> None:
    """Ctrl-C during compiled code is raised before `_answer` reaches its `try`.

    ctypes would print it and go on, with rows that nothing has written.
    """
    earlier = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        traceback = unraisable.exc_traceback
        if traceback is not None and traceback.tb_frame.f_code is _answer.__code__:
            _caught.setdefault(threading.get_ident(), unraisable.exc_value)
        else:
            earlier(unraisable)

    sys.unraisablehook = hook


def entry_point(function: Callable[[int, int, int], None], cost_port: int) -> Any:
    """A C function. Whoever runs code that calls it must then call `raise_caught`."""
    _catch_on_entry()
    return _ENTRY(functools.partial(_answer, function, cost_port))


def raise_caught() -> None:
    if _caught and (error := _caught.pop(threading.get_ident(), None)):
        raise error
