"""The types of a kernel's arguments, and where the entry from Python lays their words."""

import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Kind: TypeAlias = "Scalar | Array | Group"

_SCALARS = {
    "b": np.dtype(np.bool_),
    "i": np.dtype(np.int64),
    "u": np.dtype(np.int64),
    "f": np.dtype(np.float64),
}


@dataclass(frozen=True)
class Scalar:
    dtype: np.dtype[Any]
    words = 1

    def __str__(self) -> str:
        return self.dtype.str


@dataclass(frozen=True)
class Array:
    """Contiguous, of any shape. The kernel gets a span: its address and its count of elements."""

    dtype: np.dtype[Any]
    words = 2

    def __str__(self) -> str:
        return f"{self.dtype.descr}"


@dataclass(frozen=True)
class Group:
    """A tuple, or a named tuple."""

    type: Any
    members: tuple[Kind, ...]

    @property
    def words(self) -> int:
        return sum(member.words for member in self.members)

    def offsets(self) -> Iterator[tuple[int, Kind]]:
        """Each member, after the number of its first word."""
        offset = 0
        for member in self.members:
            yield offset, member
            offset += member.words

    def __str__(self) -> str:
        fields = getattr(self.type, "_fields", "")
        members = ", ".join(map(str, self.members))
        return f"{self.type.__module__}.{self.type.__qualname__}{fields}({members})"


def _scalar(number_type: Any) -> Scalar:
    if not issubclass(number_type, (int, float, np.integer, np.floating, np.bool_)):
        raise TypeError(f"Kernels take numbers, arrays and tuples, not {number_type.__name__}.")
    dtype = np.dtype(number_type)
    return Scalar(dtype if dtype == np.uint64 else _SCALARS[dtype.kind])


def kind_of(value: Any) -> Kind:
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise TypeError("Kernels take contiguous arrays.")
        return Array(value.dtype)
    if isinstance(value, tuple):
        return Group(type(value), tuple(map(kind_of, value)))
    return _scalar(type(value))


def annotated_kind(annotation: Any) -> Kind:
    """The kind that an annotation promises. `Annotated[NDArray[Any], dtype]` names a record.

    Raises TypeError if it leaves something open.
    """
    origin = typing.get_origin(annotation)
    parameters = typing.get_args(annotation)
    if origin is typing.Annotated:
        return Array(parameters[1])
    if origin is tuple:
        return Group(tuple, tuple(map(annotated_kind, parameters)))
    if origin is not None:  # NDArray, which some versions of NumPy spell ndarray[shape, dtype]
        (element,) = typing.get_args(parameters[-1]) or parameters
        if element is Any:
            raise TypeError("The elements of an array have no stated type.")
        return Array(np.dtype(element))
    if issubclass(annotation, tuple):
        return Group(annotation, annotated_members(annotation))
    return _scalar(annotation)


def annotated_members(owner: Any) -> tuple[Kind, ...]:
    """Of a function's parameters, or of a named tuple's fields."""
    hints = typing.get_type_hints(owner, include_extras=True)
    return tuple(annotated_kind(hint) for name, hint in hints.items() if name != "return")


def checked_objects(value: Any) -> Iterator[Any]:
    """What the entry compares the arguments with: each value's class, and each array's dtype."""
    yield type(value)
    if isinstance(value, np.ndarray):
        yield value.dtype
    elif isinstance(value, tuple):
        for member in value:
            yield from checked_objects(member)
