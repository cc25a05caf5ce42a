"""The base classes of values that are not plain vectors."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.autodiff.bulk import Formula, bulk_shape, evaluate
from factree.autodiff.expr import Expr
from factree.autodiff.scalars import stack, unstack
from factree.autodiff.single import compile_single
from factree.errors import ShapeError, VariableTypeError
from factree.geometry import checks

_new = object.__new__
_empty = np.empty


class Manifold:
    """One value, or an array of values, of a type that a solver can move by small steps.

    A type of one's own sets `size` (numbers stored) and `dim` (degrees of freedom) and defines
    `retract`. `local` is needed only for `ft.prior`.
    """

    size: ClassVar[int]
    dim: ClassVar[int]

    __slots__ = ("components",)
    __array_ufunc__ = None  # so that `array @ pose` is refused, not looped over

    components: tuple[Any, ...]
    """The stored numbers: each a float, an array over the batch, or a traced value."""

    def __init__(self, params: ArrayLike) -> None:
        self.components = checks.components(params, self.size, f"{type(self).__name__}'s params")

    @classmethod
    def of(cls, components: Sequence[Any]) -> Self:
        """Wrap components without checking or copying them."""
        value = _new(cls)
        value.components = tuple(components)
        return value

    @classmethod
    def from_plain(cls, array: Any) -> Self:
        """What a bare array means where a value of this type is needed."""
        return cls(array)

    @property
    def params(self) -> NDArray[Any]:
        """The stored numbers, with shape (..., size)."""
        return stack(self.components)

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch axes."""
        shapes = {getattr(part, "shape", ()) for part in self.components}
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)

    def retract(self, delta: Any) -> Self:
        """The value reached by a step of shape (..., dim). A step of zero changes nothing."""
        raise VariableTypeError(f"{type(self).__name__} must define retract(self, delta).")

    def local(self, other: Self) -> NDArray[Any]:
        """The step from this value to `other`: the inverse of `retract`."""
        raise VariableTypeError(f"{type(self).__name__} must define local(self, other) for this.")

    def shift(self, delta: Any) -> Self:
        """The retraction in whose coordinates single components are held fixed."""
        return self.retract(delta)

    def check(self, what: str) -> None:
        """Raise if the stored numbers are not a value of this type."""

    def _moved_by(self, transform: "LieGroup") -> Self:
        raise VariableTypeError(f"{type(transform).__name__} @ {type(self).__name__} is undefined.")

    def __len__(self) -> int:
        if not self.shape:
            raise VariableTypeError(f"A single {type(self).__name__} has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        shape = self.shape
        if not shape:
            raise VariableTypeError(
                f"A single {type(self).__name__} cannot be indexed. Its numbers are in `.params`."
            )
        picked = [
            (part if getattr(part, "shape", ()) == shape else np.broadcast_to(part, shape))[index]
            for part in self.components
        ]
        return self.of([part if part.ndim else float(part) for part in picked])

    def __iter__(self) -> Iterator[Self]:
        len(self)
        return (self.of(unstack(row)) for row in self.params)

    @classmethod
    def stack(cls, values: Sequence[Self]) -> Self:
        """Values of one shape, joined along a new first axis."""
        if any(type(value) is not cls for value in values):
            raise VariableTypeError(f"{cls.__name__}.stack takes only {cls.__name__} values.")
        return cls([value.params for value in values] or np.empty((0, cls.size)))

    def __repr__(self) -> str:
        name = type(self).__name__
        if self.shape:
            return f"<{name} array of shape {self.shape}>"
        return f"{name}({self.params.tolist()})"


class LieGroup(Manifold):
    """A group of transformations. Steps are on the right: `a.retract(d)` is `a @ exp(d)`."""

    point_size: ClassVar[int]
    _identity: ClassVar[tuple[float, ...]]
    _single: ClassVar["_SingleOperations"]

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        cls._single = _SingleOperations(cls)

    @classmethod
    def identity(cls, shape: int | tuple[int, ...] = ()) -> Self:
        return cls.of(cls._identity if shape == () else [np.full(shape, c) for c in cls._identity])

    @classmethod
    def exp(cls, tangent: Any) -> Self:
        """The group exponential of tangent vectors of shape (..., dim)."""
        parts = checks.components(tangent, cls.dim, cls._single.tangent_name)
        if type(parts[0]) is float and (result := cls._single.exp(parts)) is not NotImplemented:
            value = _new(cls)
            value.components = result
            return value
        if bulk_shape(parts) is None:
            return cls._exp(*parts)
        return cls.of(unstack(evaluate(_formulas(cls).exp, parts)))

    def log(self) -> NDArray[Any]:
        """The inverse of `exp`, with the rotation angle at most pi."""
        parts = self.components
        if type(parts[0]) is float and self._single.log(parts, out := _empty(self.dim)) is None:
            return out
        return evaluate(_formulas(type(self)).log, parts)

    def to_matrix(self) -> NDArray[Any]:
        """A rotation's matrix, or a pose's homogeneous one."""
        parts = self.components
        single = self._single
        if type(parts[0]) is float and single.matrix(parts, out := _empty(single.shape)) is None:
            return out
        flat = evaluate(_formulas(type(self)).matrix, parts)
        side = math.isqrt(flat.shape[-1])
        return flat.reshape(*flat.shape[:-1], side, side)

    def adjoint(self) -> NDArray[Any]:
        """The matrix, (..., dim, dim), for which `a @ exp(d)` is `exp(a.adjoint() @ d) @ a`."""
        flat = evaluate(_formulas(type(self)).adjoint, self.components)
        if flat.shape[:-1] != self.shape:  # it does not depend on every component
            flat = np.broadcast_to(flat, (*self.shape, self.dim**2)).copy()
        return flat.reshape(*self.shape, self.dim, self.dim)

    def inverse(self) -> Self:
        raise NotImplementedError

    def __matmul__(self, other: Any) -> Any:
        """Compose with another element, or transform points of shape (..., 2) or (..., 3)."""
        parts = self.components
        point = None
        if type(other) is (group := type(self)):
            if type(parts[0]) is float is type(other.components[0]):
                value = _new(group)
                value.components = result = group._single.compose(parts, other.components)
                if result is not NotImplemented:
                    return value
        elif isinstance(other, Manifold):
            return other._moved_by(self)
        else:
            point = checks.components(other, self.point_size, self._single.point_name)
            is_single = type(parts[0]) is float is type(point[0])
            if is_single and self._single.act(parts, point, out := _empty(len(point))) is None:
                return out
        try:
            if point is not None:
                return evaluate(_formulas(type(self)).act, parts + point)
            if bulk_shape(parts := parts + other.components) is None:
                product = self._compose(other)
                return product if Expr in map(type, parts) else product._without_drift()
            return self.of(unstack(evaluate(_formulas(type(self)).compose, parts)))
        except ValueError:
            theirs = other.shape if point is None else np.shape(point[0])
            raise ShapeError(f"Batches of shape {self.shape} and {theirs} do not match.") from None

    def retract(self, delta: Any) -> Self:
        return self._compose(self.exp(delta)).normalized()

    def local(self, other: Self) -> NDArray[Any]:
        step: NDArray[Any] = (self.inverse() @ other).log()
        return step

    def normalized(self) -> Self:
        """The same element without the drift that rounding leaves after many compositions."""
        raise NotImplementedError

    def _without_drift(self) -> Self:
        """`normalized`, if rounding has begun to add up. Otherwise the same bits.

        A recurrence such as `b @ a.inverse() @ b` would more than double the drift at each step.
        """
        return self

    @classmethod
    def _from_single_matrix(cls, matrix: Any) -> Self | None:
        """A fast path of `from_matrix`. None for all but one valid matrix of doubles."""
        if type(matrix) is np.ndarray and matrix.shape == cls._single.shape:
            parts = cls._single.from_matrix(matrix)
            if parts is not NotImplemented and not math.isnan(parts[-1]):
                return cls.of(parts)
        return None

    @classmethod
    def _from_entries(cls, *entries: Any) -> Sequence[Any]:
        """The components for a matrix's entries, by rows. The last is NaN if that is invalid."""
        raise NotImplementedError

    @classmethod
    def _exp(cls, *tangent: Any) -> Self:
        raise NotImplementedError

    def _log(self) -> Sequence[Any]:
        raise NotImplementedError

    def _compose(self, other: Self) -> Self:
        raise NotImplementedError

    def _act(self, *point: Any) -> Sequence[Any]:
        raise NotImplementedError

    def _adjoint(self, *tangent: Any) -> Sequence[Any]:
        """The adjoint times a tangent vector."""
        raise NotImplementedError

    @classmethod
    def _bracket(cls, a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
        """The Lie bracket of two tangent vectors."""
        raise NotImplementedError

    def rows(self) -> Sequence[Sequence[Any]]:
        """Those of `to_matrix`, as scalars."""
        raise NotImplementedError


class _Formulas(NamedTuple):
    """A group's operations from scalars to scalars."""

    exp: Formula
    log: Formula
    compose: Formula
    inverse: Formula
    act: Formula
    matrix: Formula
    adjoint: Formula


def _list_formulas(group: Any) -> _Formulas:
    size = group.size
    of = group.of

    def adjoint(*parts: Any) -> list[Any]:
        columns = [of(parts)._adjoint(*axis) for axis in np.eye(group.dim).tolist()]
        return [entry for row in zip(*columns, strict=True) for entry in row]

    return _Formulas(
        lambda *tangent: group._exp(*tangent).components,
        lambda *parts: of(parts)._log(),
        lambda *parts: of(parts[:size])._compose(of(parts[size:]))._without_drift().components,
        lambda *parts: of(parts).inverse().components,
        lambda *parts: of(parts[:size])._act(*parts[size:]),
        lambda *parts: [entry for row in of(parts).rows() for entry in row],
        adjoint,
    )


_formulas: Callable[[Any], _Formulas] = functools.cache(_list_formulas)


class _SingleOperations:
    """A group's operations on one value, each compiled at its first use."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.tangent_name = f"The tangent of {group.__name__}"
        self.point_name = f"A point for {group.__name__}"

    def _compile(self, name: str, *examples: Any, fills: Any = None) -> Callable[..., Any]:
        formula = getattr(_formulas(self._group), name)
        if fills is None:
            return compile_single(formula, *examples)
        return compile_single(formula, *examples, _empty(fills), fills_last=True)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Of its matrices."""
        return tuple(np.shape(self._group.identity().rows()))

    @functools.cached_property
    def exp(self) -> Callable[..., Any]:
        return self._compile("exp", (0.0,) * self._group.dim)

    @functools.cached_property
    def log(self) -> Callable[..., Any]:
        return self._compile("log", self._group._identity, fills=self._group.dim)

    @functools.cached_property
    def compose(self) -> Callable[..., Any]:
        return self._compile("compose", self._group._identity, self._group._identity)

    @functools.cached_property
    def inverse(self) -> Callable[..., Any]:
        return self._compile("inverse", self._group._identity)

    @functools.cached_property
    def act(self) -> Callable[..., Any]:
        size = self._group.point_size
        return self._compile("act", self._group._identity, (0.0,) * size, fills=size)

    @functools.cached_property
    def matrix(self) -> Callable[..., Any]:
        return self._compile("matrix", self._group._identity, fills=self.shape)

    @functools.cached_property
    def from_matrix(self) -> Callable[..., Any]:
        return compile_single(self._group._from_entries, _empty(self.shape))
