"""NumPy's elementwise functions, written in the operations that can be traced."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff import arrays, expr, linalg
from factree.autodiff.expr import Term
from factree.autodiff.scalars import polynomial
from factree.errors import TraceError


def _op(name: str) -> Callable[..., Any]:
    return lambda *operands: expr.build(name, *map(expr.number, operands))


def _logical(name: str) -> Callable[..., Term]:
    return lambda *operands: expr.apply(name, *map(expr.condition, operands))


def select(test: Any, chosen: Any, otherwise: Any) -> Term:
    if isinstance(test, expr.Expr) and expr.are_conditions(chosen, otherwise):
        return _or(_and(test, chosen), _and(~test, otherwise))  # which is a condition too
    return expr.where(expr.condition(test), expr.number(chosen), expr.number(otherwise))


_and = _logical("and")
_or = _logical("or")
_sqrt = _op("sqrt")
_atan2 = _op("atan2")
_log = _op("log")
_log1p = _op("log1p")
_exp = _op("exp")
_floor = _op("floor")
_power = _op("pow")
_divide = _op("div")


def safe_root(square: Any) -> Term:
    """A length from its square. At zero, where no derivative exists, the derivative is zero."""
    return select(square == 0, 0.0, _sqrt(square))


def _truncate(x: Any) -> Any:
    return select(x < 0, -_floor(-x), _floor(x))


def _odd(function: Callable[[Any], Any]) -> Callable[[Any], Term]:
    """The odd function that equals `function` from zero up."""

    def extended(x: Any) -> Term:
        value = function(abs(x))
        return select(x < 0, -value, value)

    return extended


def _arcsinh(x: Any) -> Term:
    near = _log1p(x + x * x / (1 + _sqrt(1 + x * x)))
    return select(x > 1e8, _log(x) + math.log(2), near)  # where the square may overflow


def _log_add_exp(x: Any, y: Any) -> Any:
    larger: Any = select(x > y, x, y)
    return larger + _log1p(_exp(select(x > y, y, x) - larger))


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: _op(name) for name in expr.MEANINGS if isinstance(getattr(np, name, None), np.ufunc)},
    "add": expr.plus,
    "subtract": expr.arithmetic(expr.sub),
    "multiply": expr.times,
    "divide": expr.arithmetic(expr.div),
    "negative": _op("neg"),
    "positive": expr.number,
    "conjugate": expr.number,
    "absolute": abs,
    "real": expr.number,  # these two are ufuncs from NumPy 2.5 on
    "imag": lambda _: 0.0,
    "fabs": _op("abs"),
    "power": _power,
    "float_power": _power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: _op("div")(1, x),
    "remainder": lambda x, y: x - y * _op("floor")(x / y),
    "floor_divide": lambda x, y: _op("floor")(x / y),
    "ceil": lambda x: -_op("floor")(-x),
    "trunc": _truncate,
    "fmod": lambda x, y: x - y * _truncate(_divide(x, y)),
    "cbrt": _odd(lambda x: _power(x, 1 / 3)),
    "arcsinh": _odd(_arcsinh),
    "arccosh": lambda x: _log1p(x - 1 + _sqrt(x - 1) * _sqrt(x + 1)),
    "arctanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "logaddexp": _log_add_exp,
    "logaddexp2": lambda x, y: _log_add_exp(x * math.log(2), y * math.log(2)) / math.log(2),
    "heaviside": lambda x, at_zero: select(x == 0, at_zero, x > 0),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "signbit": lambda x: _op("copysign")(1, x) < 0,
    "fmax": lambda x, y: select((x >= y) | (y != y), x, y),
    "fmin": lambda x, y: select((x <= y) | (y != y), x, y),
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
    **dict.fromkeys(("logical_and", "bitwise_and"), _and),
    **dict.fromkeys(("logical_or", "bitwise_or"), _or),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda x, y: (x != 0) != (y != 0)),
    **dict.fromkeys(("logical_not", "invert"), _logical("not")),
}


def _array(value: Any) -> NDArray[Any]:
    return np.asarray(value, object).view(arrays.TracedArray)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    array = _array(x)
    is_matrix = array.ndim > 1 if axis is None else np.size(axis) > 1
    if ord in (None, "fro") or (ord == 2 and not is_matrix):
        square = np.asarray(_array(array * array).sum(axis, keepdims=keepdims), object)
        return np.frompyfunc(safe_root, 1, 1)(square)
    if is_matrix:
        raise TraceError("np.linalg.norm of a matrix can be traced only as the Frobenius norm.")
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(abs(array), axis, keepdims=keepdims)
    if ord == 0:
        return (array != 0).sum(axis, keepdims=keepdims)
    total = (abs(array) ** ord).sum(axis, keepdims=keepdims)
    return np.where(total == 0, 0.0, total ** (1 / ord))


_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)]


def _sinc(x: Any) -> Any:
    angle = math.pi * _array(x)
    return np.where(abs(angle) < 0.1, polynomial(angle * angle, _SINC), np.sin(angle) / angle)


def _sort(a: Any, axis: int | None = -1, **_: Any) -> NDArray[Any]:
    """An insertion sort with every comparison made. NaN goes last, as in NumPy."""
    result = _array(a).flatten() if axis is None else _array(a).copy()
    rows = np.moveaxis(result, axis or 0, 0)
    for end in range(1, len(rows)):
        for k in reversed(range(end)):
            pair = rows[k : k + 2]
            pair[...] = np.where((pair[:1] > pair[1:]) | np.isnan(pair[:1]), pair[::-1], pair)
    return result


def _median(a: Any, axis: int | None = None) -> Any:
    rows = np.moveaxis(_sort(a, axis), axis or 0, 0)
    middle = (+rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]) / 2
    return np.where(np.isnan(rows[-1]), math.nan, middle)


def _diff(a: Any, *args: Any, **options: Any) -> Any:
    if expr.are_conditions(*_array(a).flat):
        raise TraceError(
            "np.diff of conditions may mean where they change, or by how much. Write "
            "a[1:] != a[:-1] for the first, and np.diff(1 * a) for the second."
        )
    return arrays.numpy_implementation(np.diff, (_array(a), *args), options)


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for test, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(_array(test), choice, default)
    return default


def _where(condition: Any, *sides: Any) -> Any:
    if not sides:
        raise TraceError("np.where cannot be traced with one argument. Give it both sides.")
    return np.frompyfunc(select, 3, 1)(condition, *sides)


def _nan_to_num(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    array = _array(x)
    largest = np.finfo(float).max
    high = largest if posinf is None else posinf
    low = -largest if neginf is None else neginf
    if not copy:
        raise TraceError("np.nan_to_num cannot be traced with copy=False. Use what it returns.")
    return _select([np.isnan(array), array > largest, array < -largest], [nan, high, low], array)


def _is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    first, second = map(_array, (a, b))
    is_near = abs(first - second) <= atol + rtol * abs(second)
    return (is_near & np.isfinite(second)) | (first == second)


def _round(a: Any, decimals: int = 0) -> Any:
    return np.rint(_array(a) * 10.0**decimals) / 10.0**decimals


def _polyval(p: Any, x: Any) -> Any:
    return functools.reduce(lambda total, term: total * _array(x) + term, p, 0 * _array(x))


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    return start + np.multiply.outer(np.linspace(0, 1, num, endpoint), _array(stop - start))


def _full_like(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Any:
    """Of objects whatever `dtype` says, so that traced values can be stored in it."""
    return np.full(np.shape(a) if shape is None else shape, fill_value, object)


def register() -> None:
    arrays.UFUNCS.update(_FORMULAS)
    arrays.FUNCTIONS.update(
        {
            np.where: _where,
            np.select: _select,
            np.sinc: _sinc,
            np.polyval: _polyval,
            np.diff: _diff,
            np.sort: _sort,
            np.median: _median,
            np.nan_to_num: _nan_to_num,
            np.isclose: _is_close,
            np.linspace: _linspace,
            np.count_nonzero: lambda a, axis=None: np.sum(_array(a) != 0, axis),
            np.full_like: _full_like,
            np.zeros_like: lambda a, *rest, **named: _full_like(a, 0.0, *rest, **named),
            np.ones_like: lambda a, *rest, **named: _full_like(a, 1.0, *rest, **named),
            np.round: _round,
            np.around: _round,
            np.linalg.norm: _norm,
            np.linalg.solve: linalg.solve,
            np.linalg.inv: linalg.inv,
            np.linalg.det: linalg.det,
            np.linalg.slogdet: linalg.slogdet,
            np.linalg.cholesky: linalg.cholesky,
        }
    )
