"""`np.interp` at traced points, in a table of constants that becomes part of the code."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff import arrays, expr
from factree.autodiff.ufuncs import select
from factree.errors import TraceError

MOST_ENTRIES = 10_000


def _constants(given: Any, name: str) -> NDArray[np.float64]:
    table = np.asarray(given)
    if any(isinstance(item, expr.Expr) for item in table.flat):
        raise TraceError(
            f"np.interp can be traced only with constant tables, and `{name}` is an argument. "
            "Pass the table as an ft.Grid with order=1."
        )
    if table.ndim != 1 or not 0 < len(table) <= MOST_ENTRIES or table.dtype.kind == "c":
        raise TraceError(
            f"`{name}` of np.interp must be a list of 1 to {MOST_ENTRIES:,} real numbers. "
            "For longer tables, use an ft.Grid."
        )
    numbers = table.astype(np.float64)
    if not np.isfinite(numbers).all():
        raise TraceError(f"`{name}` of np.interp holds NaN or infinity.")
    return numbers


def _interval(x: Any, starts: list[float]) -> Any:
    """The last one that starts at or before x, by bisection."""
    index: Any = 0.0
    count = len(starts)
    while half := count // 2:
        middle = index + half
        index = select(expr.apply("entry", middle, *starts) <= x, middle, index)
        count -= half
    return index


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    knots = _constants(xp, "xp")
    values = _constants(fp, "fp")
    widths = np.diff(knots)
    if len(knots) != len(values) or (widths < 0).any():
        raise TraceError("`xp` of np.interp must be increasing, and as long as `fp`.")
    slopes = np.divide(np.diff(values), widths, out=np.zeros_like(widths), where=widths > 0)
    # The last knot has an interval of its own, with the slope that leads to it.
    columns = knots.tolist(), values.tolist(), [*slopes.tolist(), slopes[-1:].sum().item()]
    below = values.item(0) if left is None else np.asarray(left).item()
    above = values.item(-1) if right is None else np.asarray(right).item()

    def at(point: Any) -> Any:
        index = _interval(point, columns[0])
        knot, value, slope = (expr.apply("entry", index, *column) for column in columns)
        inside = value + slope * (point - knot)
        return select(point < knots.item(0), below, select(point > knots.item(-1), above, inside))

    return np.frompyfunc(at, 1, 1)(x)


def register() -> None:
    arrays.FUNCTIONS[np.interp] = _interp
