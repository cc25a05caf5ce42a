"""Python functions that stand in for generated code, and read and write the same table of ports."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Floats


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
