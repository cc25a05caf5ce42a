"""The named columns in which factors of one kind are stored."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


@dataclass(slots=True, eq=False)
class Columns(Generic[T]):
    """One item, usually an array, for each column. Iteration is in the order of a saved file."""

    arguments: list[T]
    noise: T
    loss_scale: T
    line: T | None = None
    """For factors that were read from a file."""
    kept: Sequence[T] = ()
    """The fields of their records, to be written back as they were read."""

    @staticmethod
    def from_stored(items: Iterable[U], argument_count: int) -> "Columns[U]":
        """The inverse of iteration."""
        stored = list(items)
        noise, loss_scale, *from_file = stored[argument_count:]
        line = from_file[0] if from_file else None
        return Columns(stored[:argument_count], noise, loss_scale, line, from_file[1:])

    @property
    def inputs(self) -> list[T]:
        """Those that kernels read, in the order of their ports."""
        return [*self.arguments, self.noise, self.loss_scale]

    def __iter__(self) -> Iterator[T]:
        return iter(self.inputs if self.line is None else [*self.inputs, self.line, *self.kept])

    def map(self, function: Callable[[T], U]) -> "Columns[U]":
        return Columns(
            list(map(function, self.arguments)),
            function(self.noise),
            function(self.loss_scale),
            None if self.line is None else function(self.line),
            list(map(function, self.kept)),
        )

    def with_arguments(self, slots: Iterable[int], items: Iterable[T]) -> "Columns[T]":
        """A copy in which the arguments at `slots` are `items`."""
        arguments = list(self.arguments)
        for slot, item in zip(slots, items, strict=True):
            arguments[slot] = item
        return Columns(arguments, self.noise, self.loss_scale, self.line, self.kept)
