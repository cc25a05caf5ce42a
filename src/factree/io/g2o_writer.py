"""Writes a graph as a g2o file. Records that were read from one keep their numbers and order."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.elimination.graph import NONE
from factree.errors import FormatError
from factree.factors import g2o, landmarks, motion
from factree.geometry.spaces import SCALAR
from factree.geometry.spatial import SE3
from factree.io import g2o_records as records
from factree.io.g2o_records import EDGES, POINT, POSE, SWITCH, VERTICES, Edge, Source
from factree.io.plain import rows_as_text
from factree.io.streams import replacing
from factree.io.tagged import Table
from factree.linear.front import Floats
from factree.model.mixture import Mixtures, is_mixture
from factree.model.noise import root_matrices
from factree.model.problem import Batch, Family, Problem
from factree.model.switch import without_switches
from factree.model.table import FIXED, HAS_VALUE
from factree.model.variables import Ids

_LINES_AT_ONCE = 1 << 15

# Built-in factors that g2o has only to first order, with the kind that stands for them.
_NEAREST_KINDS = {
    motion.between: (g2o.edge_se2, g2o.edge_se3),
    motion.prior: (g2o.prior_se2, g2o.prior_se3),
}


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
    for tag, vertex in VERTICES.items():
        if vertex.encoding.space == family.space:
            return tag
    raise FormatError(f"g2o has no vertex for {family.table.family.name}, which is {family.space}.")


def _require_distinct_ids(families: Sequence[Family]) -> None:
    for role in (POSE, POINT, SWITCH):
        same = [f for f in families if VERTICES[_vertex_tag(f)].role == role]
        if len({family.space for family in same}) > 1:
            raise FormatError(f"A g2o file holds {role}s of one type, and this graph has several.")
        if len(same) > 1:
            ids = np.sort(np.concatenate([f.table.ids[: f.count] for f in same]))
            if len(shared := ids[1:][np.diff(ids) == 0]):
                raise FormatError(
                    f"Two families have a {role} {shared[0]}; g2o has one set of ids."
                )


def _extras(family: Family, defaults: tuple[float, ...], read: Table | None) -> Floats:
    """The numbers after each vertex's value. Some that were read may have left the graph."""
    extras = np.tile(defaults, (family.count, 1))
    if read is not None:
        rows = family.table.find(read.ids.ravel())
        extras[rows[rows != NONE]] = read.numbers[rows != NONE]
    return extras


def _vertices(problem: Problem, source: Source) -> Iterator[_Records]:
    families = [family for family in problem.families.values() if family.count]
    switches = {b.variables[-1][0] for b in problem.batches if without_switches(b)}
    for family in families:
        name = family.table.family.name
        if family.space == SCALAR and family not in switches and name != SWITCH:
            raise FormatError(f"g2o has no vertex for {name}, which is Scalar and no switch.")
    _require_distinct_ids(families)
    fixed: dict[str, list[Ids]] = {POSE: [], POINT: [], SWITCH: []}
    all_ids: dict[str, list[Ids]] = {role: [] for role in fixed}
    for family in families:
        if family.held is not None:
            raise FormatError(
                f"g2o cannot fix single components, as {family.keys(family.held.any(axis=1))} has."
            )
        tag, ids, own = (
            _vertex_tag(family),
            family.table.ids[: family.count],
            problem.flags[family.variables],
        )
        role, encoding, extra = VERTICES[tag]
        rows = np.flatnonzero(own & HAS_VALUE)
        columns = [ids[rows, np.newaxis], encoding.write(family.rows_in(problem.values)[rows])]
        if extra:
            read = source.vertex_extras if family.table.family.name == role else None
            columns.append(_extras(family, extra, read)[rows])
        yield _Records(tag, len(rows), columns)
        fixed[role].append(ids[own & FIXED != 0])
        all_ids[role].append(ids)
    for first, second in itertools.combinations(fixed, 2):
        for ids, others in itertools.product(fixed[second], all_ids[first]):
            if len(shared := np.intersect1d(ids, others)):
                raise FormatError(
                    f"FIX {shared[0]} would mean the {first} of that id, not the {second}."
                )
    for ids in itertools.chain(*fixed.values()):
        yield _Records(records.FIX_TAG, len(ids), [ids[:, np.newaxis]])


def _matching_edge(batch: Batch) -> tuple[str, Edge]:
    residual = batch.form.residual
    kinds = residual.kind, *_NEAREST_KINDS.get(residual.kind, ())
    for tag, edge in EDGES.items():
        spaces = [space for _, space in edge.variables]
        if (
            edge.kind in kinds
            and [f.space for f, _ in batch.variables] == spaces
            and residual.variable_slots == list(range(len(spaces)))
        ):
            return tag, edge
    raise FormatError(f"g2o has no record for the {batch.describe(0)}.")


def _converted(
    batch: Batch, source: Source, offsets: dict[int, tuple[float, ...]]
) -> tuple[str, list[NDArray[Any]]]:
    """The tag, and the columns after the ids, for factors that were not read from a file."""
    residual, noise = batch.form.residual, batch.columns[len(batch.families)]
    data = batch.columns[len(batch.variables) : len(batch.families)]
    planar = tuple(space for _, space in records.BEARING_RANGE_VARIABLES)
    if (
        residual.kind is landmarks.bearing_range_2d
        and residual.spaces[:2] == planar
        and residual.variable_slots == [0, 1]
        and batch.form.diagonal_noise
        and noise.all()
    ):
        return records.BEARING_RANGE_TAG, [*data, 1 / abs(noise)]
    tag, edge = _matching_edge(batch)
    roots = root_matrices(noise, edge.size, is_diagonal=batch.form.diagonal_noise)
    if edge.encoding is records.SIM3_LOG:
        roots = roots[..., records.SIM3_ORDER]
    information = roots.mT @ roots
    means_logarithm = source.dialect == "gtsam" and residual.kind is motion.between
    if edge.encoding is records.XYZ_XYZW and residual.kind is not edge.kind and not means_logarithm:
        information = records.for_quaternion_error(information)
    columns: list[NDArray[Any]] = [edge.encoding.write(data[0]), records.to_triangles(information)]
    if edge.has_offset:
        poses = data[1] if len(data) > 1 else SE3.identity(1).params
        distinct, inverse = np.unique(poses, axis=0, return_inverse=True)
        labels = []
        for numbers in map(tuple, distinct.tolist()):
            label = next(
                (k for k, known in offsets.items() if known == numbers),
                max(offsets, default=-1) + 1,
            )
            offsets[label] = numbers
            labels.append(label)
        columns.insert(0, np.array(labels, np.uint64)[inverse.ravel(), np.newaxis])
    return tag, columns


def _ids(batch: Batch) -> list[NDArray[Any]]:
    return [family.table.ids[rows, np.newaxis] for family, rows in batch.variables]


def _wrapping_tag(batch: Batch, wrappers: dict[str, str], tags: set[str]) -> str:
    for wrapper, tag in wrappers.items():
        if tags == {tag}:
            return wrapper
    raise FormatError(f"g2o has no record for the {batch.describe(0)}.")


def _mixtures(batch: Batch, source: Source) -> _Records:
    mixtures, origin, lines = Mixtures(batch), batch.group.key.origin, None
    if origin is None:
        tags, numbers = zip(*(_converted(c, source, {}) for c in mixtures.components), strict=True)
        tag = _wrapping_tag(batch, records.MIXTURES, set(tags))
    else:
        lines, *kept = batch.columns[len(batch.families) + 2 :]
        tag, numbers, lines = (
            origin.tag,
            tuple(zip(kept[::2], kept[1::2], strict=True)),
            lines[:, 0],
        )
    columns: list[NDArray[Any] | str] = [*_ids(mixtures.components[0]), str(len(mixtures))]
    for k, (component, own) in enumerate(zip(mixtures.components, numbers, strict=True)):
        columns += records.MIXTURES[tag], mixtures.weights[:, k : k + 1], *_ids(component), *own
    return _Records(tag, batch.count, columns, lines)


def _edges(batch: Batch, source: Source, offsets: dict[int, tuple[float, ...]]) -> _Records:
    if batch.form.loss is not None:
        raise FormatError(
            f"g2o cannot hold the {batch.form.loss.__name__} loss of the {batch.describe(0)}."
        )
    ids, origin = _ids(batch), batch.group.key.origin
    if is_mixture(batch) and (origin is None or origin.tag in records.MIXTURES):
        return _mixtures(batch, source)
    if origin is None:
        plain = without_switches(batch)
        tag, columns = _converted(plain or batch, source, offsets)
        if plain is not None:
            tag = _wrapping_tag(batch, records.SWITCHABLES, {tag})
        return _Records(tag, batch.count, [*ids, *columns])
    lines, *kept = batch.columns[len(batch.families) + 2 :]
    return _Records(origin.tag, batch.count, [*ids, *kept[2:], *kept[:2]], lines[:, 0])


def _in_file_order(parts: list[_Records]) -> Iterator[list[bytes]]:
    """The text of records that were read from a file, in the order that they had there."""
    places = [part.lines for part in parts if part.lines is not None]
    if any((np.diff(lines) < 0).any() for lines in places):
        places = [np.maximum.accumulate(lines) for lines in places]
    for start in range(0, max((int(lines[-1]) + 1 for lines in places), default=0), _LINES_AT_ONCE):
        bounds = [slice(*lines.searchsorted([start, start + _LINES_AT_ONCE])) for lines in places]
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
        for start in range(0, part.record_count, _LINES_AT_ONCE):
            yield part.text(slice(start, start + _LINES_AT_ONCE))


def write_g2o(path: Path, problem: Problem, source: Source | None) -> None:
    source = source or Source("g2o", {}, None)
    offsets = dict(source.offsets)
    vertices, fixes = list[_Records](), list[_Records]()
    for part in _vertices(problem, source):
        (fixes if part.tag == records.FIX_TAG else vertices).append(part)
    edges = [_edges(batch, source, offsets) for batch in problem.batches]
    columns = [np.array(list(offsets), np.uint64)[:, np.newaxis], np.array(list(offsets.values()))]
    chunks = itertools.chain(
        _in_turn([_Records(records.OFFSET_TAG, len(offsets), columns), *vertices]),
        _in_file_order([part for part in edges if part.lines is not None]),
        _in_turn([part for part in edges if part.lines is None]),
        _in_turn(fixes),  # last, since GTSAM silently reads no edge after one
    )
    with replacing(path) as stream:
        for lines in filter(None, chunks):
            stream.write(b"\n".join(lines) + b"\n")
