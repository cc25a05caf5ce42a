"""NumPy on traced values: a traced vector is an object array whose ufuncs record operations."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff import expr
from factree.autodiff.expr import Expr, Term
from factree.errors import TraceError


def _op(name: str) -> Callable[..., Any]:
    return lambda *operands: expr.build(name, *map(expr.number, operands))


def _logical(name: str) -> Callable[..., Term]:
    return lambda *operands: expr.apply(name, *map(expr.condition, operands))


def select(test: Any, chosen: Any, otherwise: Any) -> Term:
    return expr.where(expr.condition(test), expr.number(chosen), expr.number(otherwise))


_sqrt = _op("sqrt")
_atan2 = _op("atan2")
_log = _op("log")
_power = _op("pow")


def safe_root(square: Any) -> Term:
    """A length from its square. At zero, where no derivative exists, the derivative is zero."""
    return select(square == 0, 0.0, _sqrt(square))


_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: _op(name) for name in expr.MEANINGS if isinstance(getattr(np, name, None), np.ufunc)},
    "add": expr.arithmetic(expr.add),
    "subtract": expr.arithmetic(expr.sub),
    "multiply": expr.arithmetic(expr.mul),
    "divide": expr.arithmetic(expr.div),
    "negative": _op("neg"),
    "positive": expr.number,
    "conjugate": expr.number,
    "absolute": _op("abs"),
    "fabs": _op("abs"),
    "power": _power,
    "float_power": _power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: _op("div")(1, x),
    "remainder": lambda x, y: x - y * _op("floor")(x / y),
    "floor_divide": lambda x, y: _op("floor")(x / y),
    "ceil": lambda x: -_op("floor")(-x),
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, 0)),
    "copysign": lambda x, y: abs(x) * _op("copysign")(1, y),
    "hypot": lambda x, y: safe_root(x * x + y * y),
    "tan": lambda x: _op("sin")(x) / _op("cos")(x),
    "arctan2": _atan2,
    "arctan": lambda x: _atan2(x, 1),
    "arcsin": lambda x: _atan2(x, _sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: _atan2(_sqrt((1 - x) * (1 + x)), x),
    "exp2": lambda x: _power(2, x),
    "log2": lambda x: _log(x) / math.log(2),
    "log10": lambda x: _log(x) / math.log(10),
    "deg2rad": lambda x: x * (math.pi / 180),
    "radians": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "degrees": lambda x: x * (180 / math.pi),
    "maximum": lambda x, y: select((x >= y) | (x != x), x, y),  # NaN wins, as in NumPy
    "minimum": lambda x, y: select((x <= y) | (x != x), x, y),
    "clip": lambda x, low, high: select(x < low, low, select(x > high, high, x)),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    **dict.fromkeys(("logical_and", "bitwise_and"), _logical("and")),
    **dict.fromkeys(("logical_or", "bitwise_or"), _logical("or")),
    **dict.fromkeys(("logical_not", "invert"), _logical("not")),
}


class TracedArray(np.ndarray[Any, np.dtype[np.object_]]):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return apply_function(function, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return traced(super().__getitem__(index))


def traced(value: Any) -> Any:
    """An object array as a `TracedArray`, or as its element if it has no axes."""
    if not isinstance(value, np.ndarray) or value.dtype != object:
        return value
    return value.view(TracedArray) if value.ndim else value.item()


def is_traced(value: Any) -> bool:
    return isinstance(value, Expr) or (isinstance(value, np.ndarray) and value.dtype == object)


def _plain(value: Any) -> Any:
    """`value` in a form that NumPy treats as ordinary objects."""
    if isinstance(value, list | tuple):
        return type(value)(_plain(item) for item in value)
    return np.asarray(value, object) if isinstance(value, Expr | TracedArray) else value


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    (target,) = options.pop("out", (None,))
    if ufunc is np.matmul:
        result = np.matmul(*_plain(inputs))
    elif ufunc.__name__ in _UFUNCS:
        elementwise = np.frompyfunc(_UFUNCS[ufunc.__name__], ufunc.nin, 1)
        options.pop("dtype", None)
        if method == "reduce" and options.get("axis", 0) is None:
            inputs = [inputs[0].ravel()]
            options = {**options, "axis": 0}
        result = getattr(elementwise, method)(*_plain(inputs), **options)
    else:
        raise TraceError(f"np.{ufunc.__name__} cannot be traced.")
    if target is None:
        return traced(result)
    target[...] = result
    return target


def _norm(array: NDArray[Any], ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, "fro") and (ord != 2 or (array.ndim > 1 and axis is None)):
        raise TraceError("np.linalg.norm can be traced only as the Euclidean norm.")
    square = np.asarray((array * array).sum(axis, keepdims=keepdims), object)
    return np.frompyfunc(safe_root, 1, 1)(square)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: np.frompyfunc(select, 3, 1),
    np.linalg.norm: _norm,
}


_NEED_LAPACK = {"cholesky", "det", "eig", "eigh", "inv", "lstsq", "pinv", "qr", "solve", "svd"}


def apply_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in _FUNCTIONS:
        return traced(_FUNCTIONS[function](*_plain(args), **kwargs))
    # NumPy's own implementation, which reaches traced values through the ufuncs above.
    args = [np.asarray(a, object).view(TracedArray) if isinstance(a, Expr) else a for a in args]
    if function.__module__ == "numpy.linalg" and function.__name__ in _NEED_LAPACK:
        raise TraceError(f"np.linalg.{function.__name__} cannot be traced. Write out its formula.")
    return traced(function._implementation(*args, **kwargs))
