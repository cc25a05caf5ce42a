"""Runs scalar formulas over long arrays as one compiled loop, with no temporary arrays."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.autodiff import expr
from factree.autodiff.program import Program
from factree.autodiff.scalars import are_floats, stack

Formula: TypeAlias = Callable[..., Sequence[Any]]

# A formula's first use loads its code, which takes milliseconds: not worth it for a few values.
LEAST_BULK_COUNT = 64
_DOUBLE = np.dtype(np.float64)
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def bulk_shape(scalars: Sequence[Any]) -> tuple[int, ...] | None:
    """The shape of their batch, if they are plain numbers and it is long enough to compile for."""
    shape: tuple[int, ...] = ()
    for scalar in scalars:
        if type(scalar) is np.ndarray and scalar.dtype is _DOUBLE:
            if scalar.shape != shape:
                shape = np.broadcast_shapes(shape, scalar.shape) if shape else scalar.shape
        elif type(scalar) is not float:
            return None
    return shape if math.prod(shape) >= LEAST_BULK_COUNT else None


@functools.cache
def _loop(formula: Formula, arity: int) -> Callable[[Sequence[Any], tuple[int, ...]], Any]:
    from factree.autodiff.launch import compile_program
    from factree.runtime.memory import address_of_array

    tape = expr.Tape()
    terms = list(map(expr.number, formula(*(tape.input(port, 0) for port in range(arity)))))
    run = _ENTRY(compile_program(Program(arity, [terms])).address)
    pack = struct.Struct(f"8x{'2q8x' * (arity + 1)}").pack  # the table of `autodiff/llvm.py`

    def loop(scalars: Sequence[Any], shape: tuple[int, ...]) -> NDArray[np.float64]:
        result = np.empty((*shape, len(terms)))
        columns = []
        words = list[int]()
        for column in scalars:
            if type(column) is float:
                column = np.array([column])
            elif len(shape) > 1 or column.shape != shape:
                column = np.broadcast_to(column, shape).reshape(-1)
            columns.append(column)
            words += address_of_array(column), column.strides[0] >> 3 if len(column) > 1 else 0
        run(pack(*words, address_of_array(result), len(terms)), 0, math.prod(shape))
        return result

    return loop


def evaluate(formula: Formula, scalars: Sequence[Any]) -> NDArray[Any]:
    """`stack(formula(*scalars))`. The formula must be one lasting object, which names its code."""
    if are_floats(map(type, scalars)):
        return np.array(formula(*scalars))
    if (shape := bulk_shape(scalars)) is None:
        return stack(formula(*scalars))
    result: NDArray[Any] = _loop(formula, len(scalars))(scalars, shape)
    return result
