"""One interface over scalars, vectors and manifolds, for the code that stores and traces them."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.scalars import stack, unstack
from factree.errors import FactreeError, InvalidValueError, VariableTypeError
from factree.geometry import checks
from factree.geometry.manifold import Manifold

MOST_COMPONENTS = 1000

_SEQUENCES = list, tuple
_is_float = float.__instancecheck__


@dataclass(frozen=True, repr=False)
class Space:
    """A type of value, stored as `size` numbers with `dim` degrees of freedom."""

    name: str
    size: int
    dim: int
    manifold: type[Manifold] | None = None
    _has_check: bool = field(init=False, compare=False)  # a call of an empty one takes its time

    def __post_init__(self) -> None:
        has_check = (self.manifold or Manifold).check is not Manifold.check
        object.__setattr__(self, "_has_check", has_check)

    def __repr__(self) -> str:
        return self.name

    @property
    def has_world_axes(self) -> bool:
        """Whether `shift` differs from `retract`, as it does for poses."""
        return (self.manifold or Manifold).shift is not Manifold.shift

    def wrap(self, components: Sequence[Any]) -> Any:
        """The value that users and residuals see."""
        if self.manifold is not None:
            return self.manifold.of(components)
        return components[0] if self.name == "Scalar" else stack(components)

    def from_rows(self, rows: NDArray[np.float64]) -> Any:
        return rows if isinstance(self, Vec) else self.wrap(unstack(rows))

    def single_row(self, value: Any) -> tuple[float, ...] | None:
        """A fast path of `to_rows`: the numbers of one valid value, or None for anything else."""
        if type(value) is self.manifold:
            numbers: Any = value.components
            total = sum(numbers, 0.0) if isinstance(numbers[0], float) else None
            # If any component is an array, so is their sum.
            if not isinstance(total, float) or total - total or len(numbers) != self.size:
                return None
            if self._has_check:
                try:
                    value.check("")
                except FactreeError:
                    return None
            return numbers  # type: ignore[no-any-return]
        if self.manifold is not None:
            return None
        if self.name == "Scalar":
            numbers = [value]
        else:
            numbers = value.tolist() if type(value) is np.ndarray and value.ndim == 1 else value
        if type(numbers) not in _SEQUENCES or len(numbers) != self.size:
            return None
        is_sound = all(map(_is_float, numbers)) and math.isfinite(sum(numbers))
        return tuple(numbers) if is_sound else None

    def to_rows(self, value: Any, what: str) -> NDArray[np.float64]:
        """A copy of a user's value with shape (..., size). The caller checks that it is finite."""
        if isinstance(value, list | tuple) and value and isinstance(value[0], Manifold):
            value = type(value[0]).stack(value)
        if isinstance(value, Manifold):
            if type(value) is not self.manifold:
                raise VariableTypeError(f"{what} must be {self}, not {type(value).__name__}.")
        elif self.manifold is not None:
            try:
                value = self.manifold.from_plain(value)
            except FactreeError as error:
                raise type(error)(f"{what}: {error}") from None
        elif self.name == "Scalar":
            return checks.as_array(value, what)[..., np.newaxis]
        else:
            return checks.shaped(value, (self.size,), what)
        rows: NDArray[np.float64] = value.params
        if np.isfinite(rows).all():
            value.check(what)
        return rows

    def step(self, components: Sequence[Any], delta: Sequence[Any], *, shift: bool) -> list[Any]:
        """The components after a step by `retract`, or by `shift`."""
        if self.manifold is None:
            return [a + b for a, b in zip(components, delta, strict=True)]
        value = self.manifold.of(components)
        moved = value.shift(stack(delta)) if shift else value.retract(stack(delta))
        if type(moved) is not self.manifold:
            raise VariableTypeError(
                f"{self}.retract must return {self}, not {type(moved).__name__}."
            )
        return list(moved.components)


class Vec(Space):
    """The type of vectors of `size` numbers. Its values are plain NumPy arrays."""

    def __init__(self, size: int) -> None:
        if not 1 <= (size := operator.index(size)) <= MOST_COMPONENTS:
            raise InvalidValueError(f"A vector has 1 to {MOST_COMPONENTS} components, not {size}.")
        super().__init__(f"Vec({size})", size, size)


class Mat(Space):
    """The type of matrices of this shape. Its values are NumPy arrays; its tangent is by rows."""

    shape: tuple[int, int]

    def __init__(self, rows: int, columns: int) -> None:
        shape = operator.index(rows), operator.index(columns)
        if min(shape) < 1 or (size := math.prod(shape)) > MOST_COMPONENTS:
            raise InvalidValueError(
                f"A matrix has 1 to {MOST_COMPONENTS} entries, not {rows} x {columns}."
            )
        super().__init__(f"Mat{shape}", size, size)
        object.__setattr__(self, "shape", shape)

    def wrap(self, components: Sequence[Any]) -> Any:
        return self.from_rows(stack(components))

    def from_rows(self, rows: NDArray[np.float64]) -> Any:
        return rows.reshape(*rows.shape[:-1], *self.shape)

    def single_row(self, value: Any) -> tuple[float, ...] | None:
        is_one = type(value) is np.ndarray and value.shape == self.shape
        return super().single_row(value.ravel()) if is_one else None

    def to_rows(self, value: Any, what: str) -> NDArray[np.float64]:
        matrices = checks.shaped(value, self.shape, what)
        return matrices.reshape(*matrices.shape[:-2], self.size)


SCALAR = Space("Scalar", 1, 1)

if TYPE_CHECKING:  # a residual receives these as floats and arrays
    Scalar: TypeAlias = float
    Vec2: TypeAlias = NDArray[Any]
    Vec3: TypeAlias = NDArray[Any]
    Vector: TypeAlias = NDArray[Any]
else:
    Vector = Vec  # of any length
    Scalar = SCALAR
    Vec2 = Vec(2)
    Vec3 = Vec(3)


# Cached, since spaces that are the same object are much quicker to compare.
_one_space: Callable[..., Space] = functools.lru_cache(256)(Space)


def space_of(kind: Any) -> Space:
    """The space that a type names: `ft.Scalar`, a vector, a matrix or a `ft.Manifold`."""
    if isinstance(kind, Space):
        return kind
    if kind is float:
        return SCALAR
    if not (isinstance(kind, type) and issubclass(kind, Manifold)):
        raise VariableTypeError(
            f"{kind!r} is not a type of variable. Use ft.Scalar, ft.Vec(n), ft.Mat(m, n), ft.SE2 "
            "and the like, or a subclass of ft.Manifold."
        )
    size = getattr(kind, "size", None)
    dim = getattr(kind, "dim", None)
    if not (isinstance(size, int) and isinstance(dim, int) and 1 <= dim <= size <= MOST_COMPONENTS):
        raise VariableTypeError(
            f"{kind.__name__} must set the integers `size` and `dim`, "
            f"with 1 <= dim <= size <= {MOST_COMPONENTS}."
        )
    return _one_space(kind.__name__, size, dim, kind)
