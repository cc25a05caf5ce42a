"""The type of `Graph.source`. Each format's reader defines its own record of this shape."""

from typing import Protocol, TypeVar, runtime_checkable


@runtime_checkable
class FileSource(Protocol):
    """What a graph keeps of the file that it was read from, so that it can be written back."""

    @property
    def format(self) -> str: ...

    def extras(self) -> list[str]:
        """Notes on what is lost if the graph is written in another format."""


@runtime_checkable
class JoinableSource(Protocol):
    """The source of a format whose files can be written back as one."""

    def joined_to(self, earlier: FileSource | None, offset: int) -> FileSource | None:
        """One source for both, with `offset` added to this one's ids. None if they conflict."""


S = TypeVar("S", bound=FileSource)


def own_source(source: FileSource | None, kind: type[S], notes: list[str]) -> S | None:
    """The source, if it is of a writer's own kind. What any other holds is noted as lost."""
    if isinstance(source, kind):
        return source
    if isinstance(source, FileSource):
        notes += source.extras()
    return None
