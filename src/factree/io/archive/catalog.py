"""The names under which factors, types and losses are saved. They must never change."""

import importlib
import pkgutil
import re
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import factree.factors
import factree.geometry
from factree.core import loss
from factree.core.factor import FactorKind
from factree.errors import FormatError, VariableTypeError
from factree.geometry.manifold import Manifold
from factree.geometry.spaces import SCALAR, Mat, Space, Vec, space_of


def _is_named(item: object) -> bool:
    return isinstance(item, FactorKind) or (
        isinstance(item, type) and issubclass(item, Manifold | loss.Loss)
    )


def _contents(package: ModuleType) -> Iterator[Any]:
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        yield from vars(importlib.import_module(module.name)).values()


def name_of(item: Any) -> str:
    """Built-in ones get a prefix, so that users may use any name."""
    return f"{'factree.' * item.__module__.startswith('factree.')}{item.__name__}"


def space_name(space: Space) -> str | int:
    """A vector is known by its size."""
    if isinstance(space, Vec):
        return space.size
    return space.name if space.manifold is None else name_of(space.manifold)


class Catalog:
    def __init__(self, own: Iterable[Any]) -> None:
        own = list(own)
        for item in own:
            if not _is_named(item):
                raise VariableTypeError(
                    f"factors= takes factor functions, types and losses, not {item!r}."
                )
        annotated = [
            kind
            for item in own
            if isinstance(item, FactorKind)
            for p in item.parameters
            for kind in p.accepts
        ]
        known = (
            *_contents(factree.factors),
            *_contents(factree.geometry),
            *vars(loss).values(),
            *annotated,
            *own,
        )
        self._items = {name_of(item): item for item in known if _is_named(item)}

    def find(self, name: str) -> Any:
        if name not in self._items:
            raise FormatError(
                f"It uses {name!r:.80}, which is not built in. Pass it in factors=[...]."
            )
        return self._items[name]

    def space(self, name: str | int) -> Space:
        if shape := re.fullmatch(r"Mat\((\d+), (\d+)\)", str(name)):
            return Mat(*map(int, shape.groups()))
        if isinstance(name, int):
            return Vec(name)
        return SCALAR if name == SCALAR.name else space_of(self.find(name))
