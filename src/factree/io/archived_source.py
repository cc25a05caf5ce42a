"""What a graph keeps of the file that it was read from, as JSON and arrays, and back.

Its named tuples are stored by the names of their modules, classes and fields. A field can be added
if it has a default; any other change needs a new format version.
"""

import importlib
import re
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from factree.errors import FormatError
from factree.model.graph import Graph
from factree.model.group import GroupKey
from factree.model.variables import Variables


def describe_source(item: Any, graph: Graph, arrays: dict[str, NDArray[Any]]) -> Any:
    def each(items: Any) -> list[Any]:
        return [describe_source(member, graph, arrays) for member in items]

    if isinstance(item, np.ndarray):
        arrays[name := f"source{len(arrays)}"] = item
        return {"array": name}
    if isinstance(item, Variables):
        return {"family": item.name}
    if isinstance(item, GroupKey):
        keys = [key for key, group in graph.groups.items() if group.count]
        return {"factors": keys.index(item) if item in keys else None}
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        fields = dict(zip(item._fields, each(item), strict=True))
        return {"record": [type(item).__module__, type(item).__name__, fields]}
    if isinstance(item, tuple):
        return {"tuple": each(item)}
    if isinstance(item, dict):
        return {"pairs": [each(pair) for pair in item.items()]}
    if isinstance(item, bytes):
        return {"bytes": item.hex()}
    return each(item) if isinstance(item, list) else item


def restore_source(entry: Any, graph: Graph, arrays: dict[str, NDArray[Any]]) -> Any:
    def each(entries: Any) -> list[Any]:
        return [restore_source(member, graph, arrays) for member in entries]

    if not isinstance(entry, dict):
        return each(entry) if isinstance(entry, list) else entry
    ((form, content),) = entry.items()
    if form == "record":
        module, name, fields = content
        is_ours = re.fullmatch(r"factree\.io(\.[a-z]\w*)+", module)
        record = getattr(importlib.import_module(module), name) if is_ours else None
        if not (isinstance(record, type) and issubclass(record, tuple)):
            raise FormatError(f"Its source is a {name!r:.60}, which factree does not know.")
        return cast(Any, record)(**dict(zip(fields, each(fields.values()), strict=True)))
    makers: dict[str, Callable[[], Any]] = {
        "array": lambda: arrays[content],
        "family": lambda: graph.variables[content],
        "factors": lambda: None if content is None else list(graph.groups)[content],
        "tuple": lambda: tuple(each(content)),
        "pairs": lambda: dict(each(content)),
        "bytes": lambda: bytes.fromhex(content),
    }
    return makers[form]()
