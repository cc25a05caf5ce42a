"""Values on a regular grid, interpolated in arrays and inside factors by one formula."""

import functools
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.autodiff import bulk, expr
from factree.autodiff.arrays import traced
from factree.autodiff.scalars import stack
from factree.errors import InvalidValueError, LimitError, ShapeError, TraceError, VariableTypeError
from factree.geometry import checks
from factree.geometry.spaces import MOST_COMPONENTS, Space

_MOST_AXES = 3
_MOST_CHANNELS = MOST_COMPONENTS
_EPSILON = float(np.finfo(np.float64).eps)


def _cubic_weights(fraction: Any, is_first: Any, is_last: Any) -> list[Any]:
    """Catmull and Rom's, for the samples before, after and beyond the first of a cell.

    Past a border, the missing sample continues the line through the outermost two.
    """
    bow = 0.5 * fraction * (fraction - 1)
    beyond = bow * fraction
    before = bow - beyond
    after = fraction + before - 2 * beyond
    after += np.where(is_last, beyond, 0.0) - np.where(is_first, before, 0.0)
    return [before, after, beyond]


class _Interpolant:
    """`components` are where the first sample lies, then four numbers for each axis."""

    def __init__(self, components: Sequence[Any], order: int, channels: int | None) -> None:
        self.components = components
        self._order = order
        self._channels = channels
        self._origins, self._spacings, self._last_indices, self._strides = (
            components[first::4] for first in range(1, 5)
        )

    def _parts(self, point: Any) -> list[Any]:
        count = len(self._origins)
        if count > 1 and point.shape[-1:] != (count,):
            raise ShapeError(
                f"A point in this grid has {count} coordinates, not shape {point.shape}."
            )
        return [point[..., axis] for axis in range(count)] if count > 1 else [point[()]]

    def _coordinates(self, point: Any) -> list[Any]:
        """In cells, along each axis."""
        axes = zip(self._parts(point), self._origins, self._spacings, strict=True)
        return [(part - origin) / spacing for part, origin, spacing in axes]

    def _margins(self) -> list[Any]:
        """In cells, how far outside rounding can put a node at `origin + spacing * index`."""
        axes = zip(self._origins, self._spacings, self._last_indices, strict=True)
        return [_EPSILON * (abs(origin / spacing) + 4 * last) for origin, spacing, last in axes]

    def _contains(self, point: Any) -> Any:
        axes = zip(self._coordinates(point), self._last_indices, self._margins(), strict=True)
        return functools.reduce(
            np.logical_and, [(u >= -margin) & (u <= last + margin) for u, last, margin in axes]
        )

    def _interpolate(self, point: Any, load: Callable[[Any, int], Any]) -> list[Any]:
        """For each channel. `load` takes a sample's place and a channel."""
        offsets = []
        weights = []
        for u, last, margin, stride in zip(
            self._coordinates(point),
            self._last_indices,
            self._margins(),
            self._strides,
            strict=True,
        ):
            # NaN fails each comparison: it falls in the first cell, and stays in the fraction.
            cell = np.floor(np.where(u > 0, np.where(u < last, u, last - 1), 0.0))
            clamped = np.where(u < -margin, 0.0, np.where(u > last + margin, last, u))
            if self._order == 3:
                is_first = cell == 0
                is_last = cell + 1 == last
                before = np.where(is_first, 0.0, cell - 1)
                taps = [cell, before, cell + 1, np.where(is_last, last, cell + 2)]
                weights.append(_cubic_weights(clamped - cell, is_first, is_last))
            else:
                taps = [cell, cell + 1]
                weights.append([clamped - cell])
            offsets.append([tap * stride for tap in taps])

        def along(axis: int, place: Any, channel: int) -> Any:
            if axis == len(offsets):
                return load(place, channel)
            own, *others = (along(axis + 1, place + offset, channel) for offset in offsets[axis])
            # In differences, so that a large common offset costs the slope no digits.
            terms = (w * (other - own) for w, other in zip(weights[axis], others, strict=True))
            return own + functools.reduce(operator.add, terms)

        return [along(0, self.components[0], channel) for channel in range(self._channels or 1)]


def _per_axis(given: ArrayLike, count: int, what: str) -> NDArray[np.float64]:
    numbers = checks.as_array(given, f"The {what} of a grid")
    if numbers.shape not in ((), (count,)):
        raise ShapeError(
            f"The grid has {count} axes, but its {what} has shape {numbers.shape}. "
            "If the last axis of the values is channels, pass channels=True."
        )
    if not np.isfinite(numbers).all():
        raise InvalidValueError(f"The {what} of a grid must be finite, not {numbers.tolist()}.")
    return np.broadcast_to(numbers, count)


def _stored(values: ArrayLike) -> NDArray[Any]:
    what = "The values of a grid"
    checks.require_unmasked(values, what)
    is_loadable = isinstance(values, np.ndarray) and values.dtype in expr.LOADS.values()
    stored = np.array(values if is_loadable else checks.as_array(values, what), order="C")
    if not (is_finite := np.isfinite(stored)).all():
        place = [int(k) for k in np.unravel_index(is_finite.argmin(), stored.shape)]
        raise InvalidValueError(
            f"{what} hold NaN or infinity at {place}. Fill gaps, and mask them by a second grid."
        )
    stored.flags.writeable = False
    return stored


class Grid(_Interpolant):
    """An image, a distance field or a table, which factors take as an argument and call.

    `values[i, j]` lies at `origin + spacing * (i, j)`, with one to three axes. With `channels`, the
    values have one more axis, and a look-up gives a vector. `order` is 3 for Catmull-Rom splines or
    1 for linear interpolation. Outside, a point gets the value at the nearest point of the grid.
    The values are copied once, and cannot be changed.
    """

    def __init__(
        self,
        values: ArrayLike,
        origin: ArrayLike = 0.0,
        spacing: ArrayLike = 1.0,
        *,
        order: int = 3,
        channels: bool = False,
    ) -> None:
        if order not in (1, 3):
            raise InvalidValueError(f"A grid's order is 1 (linear) or 3 (cubic), not {order!r}.")
        if not isinstance(channels, bool | np.bool_):
            raise VariableTypeError(f"channels= is True or False, not {channels!r}.")
        self._values = stored = _stored(values)
        shape = stored.shape[:-1] if channels else stored.shape
        if not 1 <= len(shape) <= _MOST_AXES or min(shape) < 2 or not stored.size:
            raise ShapeError(
                f"A grid has 1 to {_MOST_AXES} axes of at least 2 samples, and with channels=True "
                f"one more. These values have shape {stored.shape}."
            )
        if channels and stored.shape[-1] > _MOST_CHANNELS:
            raise LimitError(f"A grid has at most {_MOST_CHANNELS:,} channels.")
        origins = _per_axis(origin, len(shape), "origin")
        spacings = _per_axis(spacing, len(shape), "spacing")
        if not spacings.all():
            raise InvalidValueError(f"The spacing of a grid must not be zero: {spacings.tolist()}.")
        axes = np.column_stack(
            [origins, spacings, np.subtract(shape, 1), stored.strides[: len(shape)]]
        )
        self.description = np.append(stored.ctypes.data, axes)[np.newaxis]
        """The port from which kernels read where its samples are."""
        super().__init__(
            [0.0, *axes.ravel().tolist()], int(order), stored.shape[-1] if channels else None
        )

    @property
    def values(self) -> NDArray[Any]:
        return self._values.view()

    @property
    def origin(self) -> NDArray[np.float64]:
        return np.array(self._origins)

    @property
    def spacing(self) -> NDArray[np.float64]:
        return np.array(self._spacings)

    def __repr__(self) -> str:
        return f"<Grid of {' x '.join(map(str, self._values.shape))} {self._values.dtype}>"

    def settings(self) -> dict[str, Any]:
        """The arguments that make this grid from its values."""
        return {
            "origin": self._origins,
            "spacing": self._spacings,
            "order": self._order,
            "channels": self._channels is not None,
        }

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(self._values.data, zlib.crc32(repr(self.settings()).encode()))

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its address."""
        return functools.partial(Grid, **self.settings()), (self._values,)

    def _points(self, points: ArrayLike) -> NDArray[np.float64]:
        given = np.asarray(points)
        if given.dtype == object and any(isinstance(item, expr.Expr) for item in given.flat):
            raise TraceError(
                "A grid must be an argument of the factor: add a parameter annotated ft.Grid."
            )
        return checks.as_array(points, "The points in a grid")

    def __call__(self, points: ArrayLike) -> Any:
        """The values at points of shape (..., axes), or of any shape if there is one axis."""
        flat = self._values.ravel()
        points = self._points(points)
        parts = self._parts(points)

        def load(place: Any, channel: int) -> Any:
            return flat[place.astype(np.intp) // flat.itemsize + channel].astype(np.float64)

        if bulk.bulk_shape(parts) is None:
            values = self._interpolate(points, load)
        else:
            formula = _channel_formula(len(parts), self._order, flat.dtype)
            address, *axes = self.description[0].tolist()
            starts = (address + k * flat.itemsize for k in range(self._channels or 1))
            values = [bulk.evaluate(formula, [*parts, start, *axes])[..., 0] for start in starts]
        return values[0] if self._channels is None else np.stack(values, axis=-1)

    def contains(self, points: ArrayLike) -> Any:
        """Whether each point lies between the first and last samples along every axis."""
        return self._contains(self._points(points))


class TracedGrid(_Interpolant):
    """What a factor's function gets for a grid. Only the type of its samples is in the code."""

    def __init__(
        self, components: Sequence[Any], order: int, channels: int | None, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(components, order, channels)
        self._dtype = dtype

    @property
    def origin(self) -> NDArray[Any]:
        return stack(self._origins)

    @property
    def spacing(self) -> NDArray[Any]:
        return stack(self._spacings)

    def _load(self, place: Any, channel: int) -> expr.Term:
        return expr.apply(f"load_{self._dtype.name}", place + channel * self._dtype.itemsize)

    def _each(self, points: Any, function: Callable[[Any], Any]) -> Any:
        points = np.asarray(points, object)
        if points.ndim <= (len(self._origins) > 1):
            return function(points)
        return traced(np.array([self._each(point, function) for point in points], object))

    def _value(self, point: NDArray[Any]) -> Any:
        values = self._interpolate(point, self._load)
        return values[0] if self._channels is None else stack(values)

    def __call__(self, points: Any) -> Any:
        return self._each(points, self._value)

    def contains(self, points: Any) -> Any:
        return self._each(points, self._contains)


@functools.cache
def _channel_formula(axis_count: int, order: int, dtype: np.dtype[Any]) -> bulk.Formula:
    """From a point's coordinates and a grid's description, the value of one channel."""

    def look_up(*scalars: Any) -> list[Any]:
        grid = TracedGrid(scalars[axis_count:], order, None, dtype)
        return [grid(stack(scalars[:axis_count]) if axis_count > 1 else scalars[0])]

    return look_up


class GridSpace(Space):
    """The type of an argument that is one particular grid.

    Whatever holds factors thus holds their grid. Their column has only its checksum, by which
    factors are compared. Kernels get its description instead, so that no address is ever stored.
    """

    grid: Grid

    def __init__(self, grid: Grid) -> None:
        size = grid.description.size
        super().__init__("Grid", size, size)
        object.__setattr__(self, "grid", grid)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GridSpace) and other.grid is self.grid

    def __hash__(self) -> int:
        return id(self.grid)

    def __reduce__(self) -> tuple[Any, ...]:
        return GridSpace, (self.grid,)

    def wrap(self, components: Sequence[Any]) -> TracedGrid:
        grid = self.grid
        return TracedGrid(components, grid._order, grid._channels, grid.values.dtype)

    def from_rows(self, rows: NDArray[np.float64]) -> Grid:
        return self.grid

    def single_row(self, value: Any) -> tuple[float, ...] | None:
        return (float(self.grid.checksum),) * self.size if value is self.grid else None

    def to_rows(self, value: Any, what: str) -> NDArray[np.float64]:
        if value is not self.grid:
            raise VariableTypeError(f"{what} must be one ft.Grid, not {type(value).__name__}.")
        return np.full(self.size, float(self.grid.checksum))
