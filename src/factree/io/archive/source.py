"""What a graph keeps of the file that it was read from, as JSON and arrays, and back.

Its named tuples are stored by the names in `_RECORDS`, which must never change, and by those of
their fields. A field can be added if it has a default; any other change needs a new format version.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import GroupKey
from factree.core.graph import Graph
from factree.core.variables import Variables
from factree.errors import FormatError
from factree.io import bundler
from factree.io.colmap import model as colmap
from factree.io.colmap import reader as colmap_reader
from factree.io.g2o import source as g2o
from factree.io.text import tagged

_RECORDS: dict[str, Any] = {
    "g2o.Source": g2o.Source,
    "g2o.Table": tagged.Table,
    "g2o.Part": tagged.Part,
    "bundler.Source": bundler.Source,
    "colmap.Source": colmap_reader.Source,
    "colmap.Model": colmap.Model,
    "colmap.CameraEntry": colmap.CameraEntry,
    "colmap.Image": colmap.Image,
    "colmap.Sensor": colmap.Sensor,
    "colmap.Rig": colmap.Rig,
    "colmap.Frame": colmap.Frame,
}
_NAMES = {record: name for name, record in _RECORDS.items()}
# Format 1 named the module in which each record was then defined.
_FORMATS_OF_MODULES = {
    "factree.io.g2o_records": "g2o",
    "factree.io.tagged": "g2o",
    "factree.io.bundler": "bundler",
    "factree.io.colmap.reader": "colmap",
    "factree.io.colmap.model": "colmap",
}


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
        return {"record": [_NAMES[type(item)], fields]}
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
        *module, name, fields = content
        name = f"{_FORMATS_OF_MODULES.get(module[0])}.{name}" if module else name
        if name not in _RECORDS:
            raise FormatError(f"Its source is a {name!r:.60}, which factree does not know.")
        return _RECORDS[name](**dict(zip(fields, each(fields.values()), strict=True)))
    makers: dict[str, Callable[[], Any]] = {
        "array": lambda: arrays[content],
        "family": lambda: graph.variables[content],
        "factors": lambda: None if content is None else list(graph.groups)[content],
        "tuple": lambda: tuple(each(content)),
        "pairs": lambda: dict(each(content)),
        "bytes": lambda: bytes.fromhex(content),
    }
    return makers[form]()
