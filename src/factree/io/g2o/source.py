"""What a graph keeps of a g2o or PyFactorGraph file, so that it can be written as it was read."""

import os
import zlib
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.io.g2o.records import OFFSET_TAG, PARAMETER_WIDTHS, VERTICES, VIEW_TAG
from factree.io.text.tagged import Table

# The tables of a source that hold times: those of poses by id, and those of edges by line.
POSE_TIMES = "POSE_TIMES"
EDGE_TIMES = "EDGE_TIMES"


def edge_labels(path: str, lines: NDArray[np.int64]) -> NDArray[np.uint64]:
    """The ids in a table of `EDGE_TIMES`, which may be of several files."""
    return lines.astype(np.uint64) + np.uint64(zlib.crc32(os.fsencode(path)) << 31)


class Source(NamedTuple):
    """What a graph keeps of its file besides its variables and factors."""

    dialect: str  # "g2o" or "gtsam": what its g2o records mean
    offsets: dict[int, tuple[float, ...]]
    vertex_extras: Table | None  # in archives of 0.2.0, which have no `tables`
    baselines: tuple[tuple[int, float], ...] = ()  # with the id of each one's camera
    point_tag: str = "VERTEX_TRACKXYZ"  # beside cameras; g2o once called it VERTEX_XYZ
    inverts_views: bool = True  # whether VIEW_TAG holds the inverse of a pose, as g2opy has it
    format: str = "g2o"  # or "pyfg"
    tables: tuple[Table, ...] = ()  # other parameters; the tags and extras of vertices; times
    sensor_tags: tuple[str, ...] = ()  # of the records that were passed over

    def carried(self, tags: Container[str]) -> Iterator[Table]:
        tables = (*self.tables, self.vertex_extras)
        return (table for table in tables if table is not None and table.tag in tags)

    def joined_to(self, earlier: object, offset: int) -> "Source | None":
        tables = [
            table._replace(ids=table.ids + np.uint64(offset))
            if table.tag in (*VERTICES, POSE_TIMES)
            else table
            for table in (*self.tables, self.vertex_extras)
            if table is not None
        ]
        own = self._replace(tables=tuple(tables), vertex_extras=None)
        if earlier is None:
            return None if offset and self.baselines else own
        if not isinstance(earlier, Source) or earlier.dialect != self.dialect:
            return None
        if VIEW_TAG in {table.tag for table in tables} or self.baselines:
            return None  # whose meaning each file chooses
        known = earlier._parameters()
        if any(known.get(label, entry) != entry for label, entry in self._parameters().items()):
            return None
        fresh = (
            table.take(~np.isin(table.ids[:, 0], [*known]))
            if table.tag in PARAMETER_WIDTHS
            else table
            for table in tables
        )
        return earlier._replace(
            offsets=earlier.offsets | self.offsets,
            format="pyfg" if "pyfg" in (earlier.format, self.format) else "g2o",
            tables=(*earlier.tables, *fresh),
            sensor_tags=tuple(dict.fromkeys(earlier.sensor_tags + self.sensor_tags)),
        )

    def _parameters(self) -> dict[int, tuple[Any, ...]]:
        """The tag and numbers of each. All tags share one set of ids."""
        found = {label: (OFFSET_TAG, *numbers) for label, numbers in self.offsets.items()}
        for table in self.carried(PARAMETER_WIDTHS):
            for (label,), numbers in zip(table.ids.tolist(), table.numbers.tolist(), strict=True):
                found[label] = table.tag, *numbers
        return found

    def lost_records(self) -> list[str]:
        """Notes on what is lost even if the graph is written as g2o."""
        lost = [f"The {tag} records are not carried." for tag in self.sensor_tags]
        return lost + ["The times are not carried."] * (self.format == "pyfg")

    def extras(self) -> list[str]:
        has_baselines = any(baseline for _, baseline in self.baselines)
        return ["The stereo baselines are not carried."] * has_baselines + self.lost_records()
