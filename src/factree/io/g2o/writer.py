"""Writes a graph as a g2o file. Records that were read from one keep their numbers and order."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.file_source import FileSource, own_source
from factree.core.mixture import Mixtures, is_mixture
from factree.core.problem import Batch, Family, Problem
from factree.core.switch import without_switches
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Ids
from factree.errors import FormatError, MissingValueError
from factree.factors import landmarks
from factree.factors.projection import DEPTHS
from factree.geometry.spaces import SCALAR
from factree.initialize.guesses import completed
from factree.io.g2o import conversion, records
from factree.io.g2o.information import from_triangles, to_triangles
from factree.io.g2o.limits import ID_LIMIT, foreign_records, ids_past_int
from factree.io.g2o.records import EDGES, ROLES, SWITCH, VERTICES
from factree.io.g2o.source import Source
from factree.io.streams import replacing
from factree.io.text.plain import LINES_AT_ONCE, rows_as_text
from factree.runtime.arrays import NONE

_HDL_POSITIONS = "EDGE_SE3_PRIORXY", "EDGE_SE3_PRIORXYZ"


class _Records(NamedTuple):
    tag: str
    record_count: int
    columns: Sequence[NDArray[Any] | str]  # each a word, a row for every record, or one for all
    lines: NDArray[np.int64] | None = None  # where they stood in the file that was read

    def text(self, rows: slice) -> list[bytes]:
        count = len(range(self.record_count)[rows])
        columns = []
        for column in (self.tag, *self.columns):
            if isinstance(column, str):
                columns.append([column.encode()] * count)
                continue
            shared = len(column) == 1
            fields = rows_as_text(column if shared else column[rows])
            columns.append(fields * count if shared else fields)
        return list(map(b" ".join, zip(*columns, strict=True)))


def _vertex_tag(family: Family) -> str:
    name = family.table.family.name
    tags = [tag for tag, vertex in VERTICES.items() if vertex.encoding.space == family.space]
    if not tags:
        raise FormatError(f"g2o has no vertex for {name}, which is {family.space}.")
    return next((tag for tag in tags if VERTICES[tag].role == name), tags[0])


def _role(family: Family) -> str:
    is_offset = family.table.family.name == records.OFFSET
    return records.OFFSET if is_offset else VERTICES[_vertex_tag(family)].role


def _own_ids(family: Family) -> Ids:
    return family.table.ids[: family.count]


def _require_vertices(problem: Problem, families: list[Family]) -> None:
    switches = {b.variables[-1][0] for b in problem.batches if without_switches(b)}
    for family in families:
        name = family.table.family.name
        if family.space == SCALAR and family not in switches and name != SWITCH:
            raise FormatError(f"g2o has no vertex for {name}, which is Scalar and no switch.")
        if family.held is not None:
            raise FormatError(
                f"g2o cannot fix single components, as {family.keys(family.held.any(axis=1))} has."
            )
    for role in ROLES:
        same = [family for family in families if _role(family) == role]
        if len({family.space for family in same}) > 1:
            raise FormatError(f"A g2o file holds {role}s of one type, and this graph has several.")
        if len(same) > 1:
            ids = np.sort(np.concatenate([_own_ids(family) for family in same]))
            if len(shared := ids[1:][np.diff(ids) == 0]):
                raise FormatError(
                    f"Two families have a {role} {shared[0]}; g2o has one set of ids."
                )


def _distinct_ids(families: list[Family], notes: list[str]) -> dict[Family, Ids]:
    """Each family's ids in the file. One that shares an id with an earlier role gets new ones."""
    written: dict[Family, Ids] = {}
    for family in sorted(families, key=lambda family: ROLES.index(_role(family))):
        written[family] = ids = _own_ids(family)
        earlier = [some for other, some in written.items() if other is not family]
        if not any(np.isin(ids, some).any() for some in earlier):
            continue
        taken = np.concatenate([*earlier, *map(_own_ids, families)])
        shift = 10 ** len(str(taken.max()))
        name = family.table.family.name
        if shift + int(ids.max()) < ID_LIMIT:
            written[family] = ids + np.uint64(shift)
            how = f"its id plus {shift}"
        else:
            free = np.setdiff1d(np.arange(len(taken) + len(ids), dtype=np.uint64), taken)
            written[family] = free[ids.argsort().argsort()]
            how = "the lowest id that is free"
        notes.append(f"g2o has one set of ids, so each {name} is written with {how}.")
    return written


def with_every_value(problem: Problem, format_name: str, notes: list[str]) -> Problem:
    """With the start that a solve would derive, since an edge is lost without its vertices."""
    if (problem.flags & HAS_VALUE).all():
        return problem
    try:
        return completed(problem)
    except MissingValueError:
        unset = problem.name_variables(problem.flags & HAS_VALUE == 0)
        notes.append(f"{unset} has no value, so {format_name} will not load the edges on it.")
        return problem


def _no_record(batch: Batch) -> FormatError:
    is_range = batch.form.residual.kind is landmarks.range
    hint = " PyFactorGraph has: end the name in .pyfg." * is_range
    return FormatError(f"g2o has no record for the {batch.describe(0)}.{hint}")


def _wrapping_tag(batch: Batch, wrappers: dict[str, str], tags: set[str]) -> str:
    for wrapper, tag in wrappers.items():
        if tags == {tag}:
            return wrapper
    raise _no_record(batch)


class _Writer:
    def __init__(self, problem: Problem, source: Source) -> None:
        self.source = source
        self.notes = source.lost_records()
        families = [family for family in problem.families.values() if family.count]
        _require_vertices(problem, families)
        self.problem = with_every_value(problem, "g2o", self.notes)
        self.ids = _distinct_ids(families, self.notes)
        self.offsets = dict(source.offsets)

    def parameters(self) -> Iterator[_Records]:
        """After the edges are made, which may add offsets."""
        labels = np.array(list(self.offsets), np.uint64)[:, np.newaxis]
        numbers = np.array(list(self.offsets.values()))
        yield _Records(records.OFFSET_TAG, len(labels), [labels, numbers])
        for table in self.source.carried(records.PARAMETER_WIDTHS):
            yield _Records(table.tag, len(table.ids), [table.ids, table.numbers])

    def some_vertices(self, family: Family, tag: str, rows: Any, extras: Any) -> _Records:
        encoding = VERTICES[tag].encoding
        stored = family.rows_in(self.problem.values)[rows]
        if tag == records.VIEW_TAG and self.source.inverts_views:
            stored = family.space.from_rows(stored).inverse().params
        columns = [self.ids[family][rows, np.newaxis], encoding.write(stored), extras]
        return _Records(tag, len(stored), [column for column in columns if column.shape[1]])

    def vertices(self, family: Family) -> Iterator[_Records]:
        """Those that were read keep their tag and extras. Some of those may have left the graph."""
        is_left = self.problem.flags[family.variables] & HAS_VALUE != 0
        for table in self.source.carried(VERTICES):
            role, encoding, _ = VERTICES[table.tag]
            if (role, encoding.space) == (family.table.family.name, family.space):
                rows = family.table.find(table.ids.ravel())
                rows, firsts = np.unique(rows, return_index=True)
                is_here = (rows != NONE) & is_left[rows]
                is_left[rows[is_here]] = False
                extras = table.numbers[firsts[is_here]]
                yield self.some_vertices(family, table.tag, rows[is_here], extras)
        tag = _vertex_tag(family)
        tag = self.source.point_tag if tag == "VERTEX_TRACKXYZ" else tag
        yield self.some_vertices(family, tag, is_left, np.array([VERTICES[tag].extra]))

    def fixes(self, family: Family) -> _Records:
        ids = self.ids[family][self.problem.flags[family.variables] & FIXED != 0]
        return _Records(records.FIX_TAG, len(ids), [ids[:, np.newaxis]])

    def offset_id(self, numbers: tuple[float, ...]) -> int:
        label = next((k for k, known in self.offsets.items() if known == numbers), None)
        if label is None:
            others = self.source.carried(records.PARAMETER_WIDTHS)
            taken = {*self.offsets, *(k for table in others for k in table.ids.ravel().tolist())}
            label = next(k for k in itertools.count() if k not in taken)
            self.offsets[label] = numbers
        return label

    def columns_of(self, edges: conversion.Converted) -> list[NDArray[Any]]:
        """Those after the ids of the vertices."""
        columns = [edges.measured, to_triangles(edges.information)]
        if edges.offsets is None:
            return columns
        distinct, inverse = np.unique(edges.offsets, axis=0, return_inverse=True)
        labels = np.array([self.offset_id(tuple(own)) for own in distinct.tolist()], np.uint64)
        return [labels[inverse.ravel(), np.newaxis], *columns]

    def converted(self, batch: Batch) -> tuple[str, list[NDArray[Any]]]:
        if (edges := conversion.converted(batch, self.problem, self.source.dialect)) is None:
            raise _no_record(batch)
        if conversion.is_bearing_and_range(batch):
            self.notes.append(
                f"g2o has no range in the plane, so {batch.count:,} bearings and ranges are "
                f"written as {edges.tag}, which agrees with them to first order."
            )
        return edges.tag, self.columns_of(edges)

    def ends(self, batch: Batch) -> list[NDArray[Any]]:
        return [self.ids[family][rows, np.newaxis] for family, rows in batch.variables]

    def mixtures(self, batch: Batch) -> _Records:
        mixtures = Mixtures(batch)
        origin = batch.group.key.origin
        lines = None
        if origin is None:
            tags, numbers = zip(*map(self.converted, mixtures.components), strict=True)
            tag = _wrapping_tag(batch, records.MIXTURES, set(tags))
        else:
            kept = batch.columns.kept
            tag = origin.tag
            lines = batch.lines
            numbers = tuple(zip(kept[::2], kept[1::2], strict=True))
        columns: list[NDArray[Any] | str] = [*self.ends(mixtures.components[0]), str(len(mixtures))]
        for k, (component, own) in enumerate(zip(mixtures.components, numbers, strict=True)):
            weights = mixtures.weights[:, k : k + 1]
            columns += records.MIXTURES[tag], weights, *self.ends(component), *own
        return _Records(tag, batch.count, columns, lines)

    def as_read(self, batch: Batch, tag: str, kept: list[Any]) -> tuple[str, list[NDArray[Any]]]:
        """With g2o's own record in the place of another's, where it has one."""
        if tag in _HDL_POSITIONS:
            information = from_triangles(kept[1], EDGES[tag].size)
            edges = conversion.position_3d(kept[0], information)
            return edges.tag, self.columns_of(edges)
        is_for_gtsam = tag == records.BEARING_RANGE_TAG and self.source.dialect == "gtsam"
        if tag in (records.BEARING_RANGE_TAG, records.RANGE_TAG) and not is_for_gtsam:
            return self.converted(batch)
        return tag, [*kept[2:], *kept[:2]]

    def edges(self, batch: Batch) -> _Records:
        if batch.form.loss is not None:
            raise FormatError(
                f"g2o cannot hold the {batch.form.loss.__name__} loss of the {batch.describe(0)}."
            )
        origin = batch.group.key.origin
        if is_mixture(batch) and (origin is None or origin.tag in records.MIXTURES):
            return self.mixtures(batch)
        if origin is None:
            plain = without_switches(batch)
            tag, columns = self.converted(plain or batch)
            if plain is not None:
                tag = _wrapping_tag(batch, records.SWITCHABLES, {tag})
            return _Records(tag, batch.count, [*self.ends(batch), *columns])
        tag, columns = self.as_read(batch, origin.tag, list(batch.columns.kept))
        return _Records(tag, batch.count, [*self.ends(batch), *columns], batch.lines)


def _in_file_order(parts: list[_Records]) -> Iterator[list[bytes]]:
    """The text of records that were read from a file, in the order that they had there."""
    places = [part.lines for part in parts if part.lines is not None]
    if any((np.diff(lines) < 0).any() for lines in places):
        places = [np.maximum.accumulate(lines) for lines in places]
    for start in range(0, max((int(lines[-1]) + 1 for lines in places), default=0), LINES_AT_ONCE):
        bounds = [slice(*lines.searchsorted([start, start + LINES_AT_ONCE])) for lines in places]
        texts = [
            t
            for part, rows in zip(parts, bounds, strict=True)
            if rows.stop > rows.start
            for t in part.text(rows)
        ]
        order = np.argsort(
            np.concatenate([lines[rows] for lines, rows in zip(places, bounds, strict=True)]),
            kind="stable",
        )
        yield [texts[k] for k in order.tolist()]


def _in_turn(parts: list[_Records]) -> Iterator[list[bytes]]:
    for part in parts:
        for start in range(0, part.record_count, LINES_AT_ONCE):
            yield part.text(slice(start, start + LINES_AT_ONCE))


def write_g2o(path: Path, problem: Problem, source: FileSource | None) -> list[str]:
    """Returns what was changed for g2o, and what it will not load."""
    if any(batch.form.residual.kind in DEPTHS for batch in problem.batches):
        from factree.io.g2o.cameras import write_cameras

        notes: list[str] = []
        write_cameras(path, problem, own_source(source, Source, notes), notes)
        return notes
    writer = _Writer(problem, source if isinstance(source, Source) else Source("g2o", {}, None))
    edges = [writer.edges(batch) for batch in problem.batches]
    head = [*writer.parameters(), *(p for family in writer.ids for p in writer.vertices(family))]
    by_file: defaultdict[str, list[_Records]] = defaultdict(list)
    for batch, part in zip(problem.batches, edges, strict=True):
        if origin := batch.group.key.origin:
            by_file[origin.path].append(part)
    chunks = itertools.chain(
        _in_turn(head),
        *map(_in_file_order, by_file.values()),
        _in_turn([part for part in edges if part.lines is None]),
        _in_turn(list(map(writer.fixes, writer.ids))),  # last: GTSAM reads no edge after one
    )
    with replacing(path) as stream:
        for lines in filter(None, chunks):
            stream.write(b"\n".join(lines) + b"\n")
    tags = [part.tag for part in head + edges if part.record_count]
    return writer.notes + foreign_records(tags) + ids_past_int(writer.ids.values())
