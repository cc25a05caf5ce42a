"""Writes a graph as PyFactorGraph's text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from factree.core.file_source import FileSource, own_source
from factree.core.problem import Batch, Family, Problem
from factree.core.table import HAS_VALUE
from factree.errors import FormatError
from factree.factors import landmarks
from factree.io.g2o import conversion, records
from factree.io.g2o.information import for_quaternion_error, inverse_covariances, to_triangles
from factree.io.g2o.pyfg import EDGE_TAGS, LANDMARK, ROBOT_STRIDE, VERTEX_TAGS
from factree.io.g2o.records import EDGES, POINT, POSE, RANGE_TAG, VERTICES
from factree.io.g2o.source import EDGE_TIMES, POSE_TIMES, Source, edge_labels
from factree.io.g2o.writer import with_every_value
from factree.io.scene import fixes_lost
from factree.io.streams import replacing
from factree.io.text.plain import rows_as_text
from factree.runtime.arrays import Floats


class _Writer(NamedTuple):
    problem: Problem
    source: Source

    def times(self, tag: str, labels: Any) -> Floats:
        """Those that were read, and 0 for the rest."""
        known: dict[int, float] = {}
        for table in self.source.carried([tag]):
            known |= zip(table.ids.ravel().tolist(), table.numbers.ravel().tolist(), strict=True)
        return np.array([[known.get(label, 0.0)] for label in labels.tolist()])

    def vertices(self, family: Family) -> Iterator[bytes]:
        rows = np.flatnonzero(self.problem.flags[family.variables] & HAS_VALUE)
        rows = rows[family.table.ids[rows].argsort()]
        tag, role = _vertex_record(family)
        times = [self.times(POSE_TIMES, family.table.ids[rows])] * (role == POSE)
        values = family.rows_in(self.problem.values)[rows]
        return _lines(tag, *map(rows_as_text, times), _names(family, rows), rows_as_text(values))

    def edges(self, batch: Batch) -> Iterator[bytes]:
        tag, measured, information = self.record(batch)
        size = information.shape[-1]
        covariances, is_singular = inverse_covariances(to_triangles(information), size)
        if is_singular.any():
            singular = batch.describe(int(is_singular.argmax()))
            raise FormatError(f"PyFactorGraph holds covariances, and the {singular} has none.")
        origin = batch.group.key.origin
        labels = edge_labels(origin.path if origin else "", batch.lines)
        numbers = (
            np.broadcast_to(part, (batch.count, part.shape[1]))
            for part in (measured, _rounded(to_triangles(covariances)))
        )
        names = (_names(family, rows) for family, rows in batch.variables)
        times = rows_as_text(self.times(EDGE_TIMES, labels))
        return _lines(tag, times, *names, *map(rows_as_text, numbers))

    def record(self, batch: Batch) -> tuple[str, Floats, Floats]:
        """The tag, the measurements, and the information on positions and angles."""
        residual = batch.form.residual
        if batch.form.loss is not None:
            raise FormatError(f"PyFactorGraph cannot hold the loss of the {batch.describe(0)}.")
        if residual.kind is landmarks.range and residual.variable_slots == [0, 1]:
            return RANGE_TAG, batch.columns.arguments[2], batch.information()
        edges = conversion.converted(batch, self.problem)
        tags = {own: tag for tag, own in EDGE_TAGS.items()}
        if (
            edges is None
            or edges.tag not in tags
            or conversion.is_bearing_and_range(batch)
            or (edges.offsets is not None and (edges.offsets != records.IDENTITY_OFFSET).any())
        ):
            raise FormatError(f"PyFactorGraph has no record for the {batch.describe(0)}.")
        information = edges.information
        if EDGES[edges.tag].encoding is records.XYZ_XYZW:
            information = information / for_quaternion_error(np.ones((6, 6)))
        return tags[edges.tag], edges.measured, information


def _vertex_record(family: Family) -> tuple[str, str]:
    """The tag and the role."""
    for tag, own in VERTEX_TAGS.items():
        if VERTICES[own].encoding.space == family.space:
            return tag, VERTICES[own].role
    name = family.table.family.name
    raise FormatError(f"PyFactorGraph has no vertex for {name}, which is {family.space}.")


def _names(family: Family, rows: Any) -> list[bytes]:
    robots, numbers = np.divmod(family.table.ids[rows], np.uint64(ROBOT_STRIDE))
    is_point = _vertex_record(family)[1] == POINT
    if (unnamed := robots > 0 if is_point else (robots == LANDMARK) | (robots > 25)).any():
        raise FormatError(
            f"PyFactorGraph has no name for {family.keys(rows[unnamed])}: the id is too large."
        )
    letters = robots + np.uint64(ord("L" if is_point else "A"))
    return [b"%c%d" % name for name in zip(letters.tolist(), numbers.tolist(), strict=True)]


def _rounded(numbers: Floats) -> Floats:
    """Without the last digits, which inverting a matrix twice has changed."""
    return np.char.mod("%.14g", numbers).astype(np.float64)


def _lines(tag: str, *columns: list[bytes]) -> Iterator[bytes]:
    return (b" ".join([tag.encode(), *words]) + b"\n" for words in zip(*columns, strict=True))


def write_pyfg(path: Path, problem: Problem, source: FileSource | None) -> list[str]:
    """Returns what was not carried."""
    families = [family for family in problem.families.values() if family.count]
    roles = [_vertex_record(family)[1] for family in families]
    if len(set(roles)) < len(roles):
        raise FormatError("PyFactorGraph holds one family of poses and one of points.")
    notes = fixes_lost(problem)
    own = own_source(source, Source, notes)
    if own is not None and own.format != "pyfg":
        notes += own.extras()
    writer = _Writer(
        with_every_value(problem, "PyFactorGraph", notes), own or Source("g2o", {}, None)
    )
    families.sort(key=lambda family: _vertex_record(family)[1] != POSE)  # it needs a pose first
    parts = [*map(writer.vertices, families), *map(writer.edges, problem.batches)]
    with replacing(path) as stream:
        for lines in parts:
            stream.writelines(lines)
    return notes
