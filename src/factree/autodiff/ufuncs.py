"""NumPy's elementwise functions, written in the operations that can be traced."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff import arrays, expr
from factree.autodiff.expr import Term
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


_FORMULAS: dict[str, Callable[..., Any]] = {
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


def _norm(array: NDArray[Any], ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, "fro") and (ord != 2 or (array.ndim > 1 and axis is None)):
        raise TraceError("np.linalg.norm can be traced only as the Euclidean norm.")
    square = np.asarray((array * array).sum(axis, keepdims=keepdims), object)
    return np.frompyfunc(safe_root, 1, 1)(square)


def register() -> None:
    arrays.UFUNCS.update(_FORMULAS)
    arrays.FUNCTIONS.update({np.where: np.frompyfunc(select, 3, 1), np.linalg.norm: _norm})
