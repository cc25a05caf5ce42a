"""Values between others: geodesics, and uniform cumulative B-splines."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.autodiff.arrays import is_traced, traced
from factree.autodiff.scalars import polynomial, stack, unstack
from factree.errors import InvalidValueError, ShapeError, VariableTypeError
from factree.geometry import checks
from factree.geometry.manifold import LieGroup, Manifold

MOST_ORDER = 10


def _times(value: ArrayLike, what: str, others: Sequence[Any]) -> Any:
    """Finite numbers, and only one if it or `others` are traced."""
    times = checks.scalar(value, what)
    if np.ndim(times) and any(map(is_traced, (times, *others))):
        raise ShapeError(f"{what} must be one number inside a factor. Loop over several.")
    checks.require(np.isfinite(times), what, "is not finite")
    return times


def _scaled(weight: Any, vectors: NDArray[Any]) -> Any:
    return (weight[..., np.newaxis] if isinstance(weight, np.ndarray) else weight) * vectors


def _require_matching(*shapes: tuple[int, ...]) -> None:
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            "interpolate's ends and fraction have the batch shapes {}, {} and {}, "
            "which do not match.".format(*shapes)
        ) from None


def interpolate(a: Any, b: Any, fraction: ArrayLike) -> Any:
    """The value at `fraction` of the way from `a` to `b`, along the geodesic between them.

    The ends are poses, rotations or other manifolds of one type, or numbers, or vectors along the
    last axis. Batches broadcast, and a fraction outside 0 to 1 extrapolates.
    """
    if isinstance(a, Manifold) or isinstance(b, Manifold):
        if type(a) is not type(b):
            raise VariableTypeError(
                f"interpolate needs ends of one type, not {type(a).__name__} "
                f"and {type(b).__name__}."
            )
        weight = _times(fraction, "The fraction", a.components + b.components)
        _require_matching(a.shape, b.shape, np.shape(weight))
        return a.retract(_scaled(weight, a.local(b)))
    first = checks.scalar(a, "The first end")
    last = checks.scalar(b, "The second end")
    weight = _times(fraction, "The fraction", (first, last))
    if np.shape(first)[-1:] != np.shape(last)[-1:]:
        raise ShapeError(f"interpolate's ends have shapes {np.shape(first)} and {np.shape(last)}.")
    if not np.ndim(first):
        return first + weight * (last - first)
    if first.ndim == last.ndim == 1 and first.shape == np.shape(weight) != (1,):
        raise ShapeError(
            f"interpolate's ends may be one vector or {len(first)} numbers. "
            "Write a[None] for a vector, or a[:, None] for numbers."
        )
    _require_matching(first.shape[:-1], last.shape[:-1], np.shape(weight))
    return first + _scaled(weight, last - first)


@functools.cache
def _cumulative_basis(order: int, derivative: int) -> list[list[float]]:
    """For each difference of a segment's controls, its weight as a polynomial in the fraction.

    The blending matrix is that of Sommer et al., "Efficient derivative computation for cumulative
    B-splines on Lie groups" (2020).
    """
    degree = order - 1
    blending = np.zeros((order, order))
    for control, power in np.ndindex(order, order):
        blending[control, power] = math.comb(degree, power) * sum(
            (-1) ** k * math.comb(order, k) * (degree - control - k) ** (degree - power)
            for k in range(order - control)
        )
    cumulative = blending[::-1].cumsum(axis=0)[::-1] / math.factorial(degree)
    basis: list[list[float]] = np.polynomial.polynomial.polyder(
        cumulative[1:], derivative, axis=1
    ).tolist()
    return basis


def _row(table: NDArray[Any], index: Any) -> Any:
    """`table[index]`, where the index is a whole float and may be traced."""
    if not is_traced(index):
        return table[np.asarray(index, np.intp)]
    row = table[0]
    for place in range(1, len(table)):
        row = np.where(index >= place, table[place], row)
    return row


class _Segment(NamedTuple):
    index: Any
    fraction: Any
    differences: list[Any]  # from each of its controls to the next


class Spline:
    """A uniform cumulative B-spline of poses, rotations, vectors or numbers. Call it with times.

    Segment i lasts from `start + i * spacing` for one `spacing`, and depends on the `order`
    controls from i on. Order 4 is cubic. Before the first segment and after the last, those go on.
    Inside a factor, the controls, the times, `start` and `spacing` may all be variables.
    """

    def __init__(
        self, controls: Any, *, start: float = 0.0, spacing: float = 1.0, order: int = 4
    ) -> None:
        if order not in range(2, MOST_ORDER + 1):
            raise InvalidValueError(f"A spline's order is from 2 to {MOST_ORDER}, not {order!r}.")
        self._order = int(order)
        self._start = _times(start, "The spline's start", ())
        self._spacing = _times(spacing, "The spline's spacing", ())
        if np.ndim(self._start) or np.ndim(self._spacing):
            raise ShapeError("A spline has one start and one spacing.")
        checks.require(self._spacing > 0, "The spline's spacing", "must be positive")
        self._group, table = _control_table(controls)
        if table.ndim not in ((2,) if self._group else (1, 2)) or len(table) < order:
            shape = table.shape[:-1] if self._group else table.shape
            raise ShapeError(
                f"A spline of order {order} needs a sequence of at least {order} controls, "
                f"not shape {shape}."
            )
        self._is_scalar = table.ndim == 1
        self._controls = table = table.reshape(len(table), -1)
        if not is_traced(table):
            checks.require(np.isfinite(table).all(axis=1), "The control", "is not finite")
        if self._group is None:
            self._differences = table[1:] - table[:-1]
        elif is_traced(table):
            pairs = itertools.pairwise(map(self._element, table))
            self._differences = traced(np.array([a.local(b) for a, b in pairs], object))
        else:
            self._differences = self._element(table[:-1]).local(self._element(table[1:]))

    def __call__(self, time: ArrayLike) -> Any:
        segment = self._segment(time)
        first = _row(self._controls, segment.index)
        steps = self._weighted(segment, 0)
        if self._group is None:
            return self._plain(sum(steps, first))
        return functools.reduce(self._group.retract, steps, self._element(first))

    def velocity(self, time: ArrayLike) -> Any:
        """The rate of change. On a group it is a tangent vector, so in the moving frame."""
        return self._rates(time, 1)

    def acceleration(self, time: ArrayLike) -> Any:
        """The rate of change of the numbers that `velocity` gives."""
        return self._rates(time, 2)

    def _element(self, rows: NDArray[Any]) -> LieGroup:
        assert self._group is not None
        return self._group.of(unstack(rows))

    def _plain(self, vectors: Any) -> Any:
        return unstack(vectors)[0] if self._is_scalar else vectors

    def _segment(self, time: ArrayLike) -> _Segment:
        time = _times(time, "The time", (self._controls, self._start, self._spacing))
        place = (time - self._start) / self._spacing
        last = len(self._controls) - self._order
        index = np.clip(np.floor(place), 0, last) if last else np.zeros(np.shape(place))[()]
        differences = [
            _row(self._differences[k : k + last + 1], index) for k in range(self._order - 1)
        ]
        return _Segment(index, place - index, differences)

    def _weighted(self, segment: _Segment, derivative: int) -> list[Any]:
        """The differences times their weights, or times a time derivative of those."""
        weights = (
            polynomial(segment.fraction, coefficients) / self._spacing**derivative
            for coefficients in _cumulative_basis(self._order, derivative)
        )
        return list(map(_scaled, weights, segment.differences))

    def _rates(self, time: ArrayLike, derivative: int) -> Any:
        """On a group, by the recurrences of Sommer et al."""
        segment = self._segment(time)
        if (group := self._group) is None:
            return self._plain(sum(self._weighted(segment, derivative)))
        velocity: Any = np.zeros(group.dim)
        acceleration: Any = np.zeros(group.dim)
        steps = (self._weighted(segment, count) for count in range(3))
        for step, slope, curvature in zip(*steps, strict=True):
            back = group.exp(-step)
            velocity = stack(back._adjoint(*unstack(velocity))) + slope
            if derivative == 2:
                turning = stack(group._bracket(unstack(velocity), unstack(slope)))
                acceleration = stack(back._adjoint(*unstack(acceleration))) + curvature + turning
        return velocity if derivative == 1 else acceleration


def _control_table(controls: Any) -> tuple[type[LieGroup] | None, NDArray[Any]]:
    """Their group, if they have one, and their numbers with a row for each control."""
    if isinstance(controls, list | tuple) and controls and isinstance(controls[0], Manifold):
        if any(type(control) is not type(controls[0]) for control in controls):
            raise VariableTypeError("A spline's controls must be of one type.")
        kind = type(controls[0])
        numbers = [control.params for control in controls]
    elif isinstance(controls, Manifold):
        kind = type(controls)
        numbers = controls.params  # type: ignore[assignment]
    else:
        return None, checks.as_array(controls, "A spline's controls")
    if not issubclass(kind, LieGroup):
        raise VariableTypeError(f"A spline needs a group or vectors, not {kind.__name__}.")
    return kind, checks.as_array(numbers, "A spline's controls")
