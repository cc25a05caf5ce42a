"""Builds a graph from a g2o, TORO or iSAM file."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from factree.choices import Dialect
from factree.elimination.forest import grow_forest
from factree.elimination.graph import NONE
from factree.errors import FactreeError, FormatError, InvalidValueError
from factree.factors import landmarks, motion
from factree.geometry.spaces import SCALAR, Space
from factree.io import g2o_records as records
from factree.io import hypotheses, legacy
from factree.io.g2o_records import EDGES, POINT, POSE, SWITCH, VERTICES, Edge, Source
from factree.io.tagged import Grammar, Table, read_tables
from factree.linear.front import Floats
from factree.model.doubts import plain_batches
from factree.model.factor import Factors, Origin
from factree.model.graph import Graph
from factree.model.group import Handle
from factree.model.mixture import mixture_of, weakened
from factree.model.noise import Noise, information_roots
from factree.model.problem import Problem
from factree.model.switch import switchable
from factree.model.table import FIXED, HAS_VALUE
from factree.model.variables import Keys, Variables

T = TypeVar("T")

_SYNTAXES = {**records.SYNTAXES, **legacy.SYNTAXES}
_SYNTAXES[hypotheses.TAG] = hypotheses.extended(_SYNTAXES[hypotheses.TAG])
_GRAMMAR = Grammar(_SYNTAXES)
_INTRINSICS = {records.LENS_EDGE_TAG: records.LENS_TAG, records.CAMERA_EDGE_TAG: records.CAMERA_TAG}


def _distinct(rows: NDArray[Any]) -> NDArray[Any]:
    """One row if all are the same, as a simulated file's weights are."""
    # A view of one row would keep the file's whole table in memory.
    return rows[:1].copy() if (rows == rows[0]).all() else np.ascontiguousarray(rows)


class _Builder:
    def __init__(self, path: Path, dialect: str, repair_information: bool) -> None:
        self.path, self.repair_information = path, repair_information
        self.graph = Graph()
        self.graph.source = self.source = Source(dialect, {}, None)

    def error(self, table: Table, row: Any, complaint: str) -> FormatError:
        return FormatError(f"{self.path}:{table.lines[row]}: {complaint}")

    def locating(self, table: Table, convert: Callable[[Table], T]) -> T:
        """`convert(table)`; if that refuses a value, the error names its line."""
        try:
            with np.errstate(all="ignore"):
                return convert(table)
        except FactreeError as error:
            if len(table.lines) == 1:
                complaint = (
                    str(error).replace(" at index 0, ", " at index ").replace(" at index 0", "")
                )
                raise self.error(table, 0, f"{table.tag}: {complaint}") from None
            for half in np.array_split(np.arange(len(table.lines)), 2):
                self.locating(table.take(half), convert)
            raise

    def keys(self, table: Table, column: int, role: str, space: Space) -> Keys:
        family = self.graph.variables.get(role) or Variables(role, space)
        if family.space != space:
            complaint = (
                f"{table.tag} needs a {role} of type {space}, but others are {family.space}."
            )
            raise self.error(table, 0, complaint)
        return Keys(family, np.ascontiguousarray(table.ids[:, column]))

    def require_one_value_each(self, table: Table) -> None:
        if (table.ids[1:, 0] > table.ids[:-1, 0]).all():
            return
        order = np.argsort(table.ids[:, 0], kind="stable")
        repeats = np.flatnonzero(np.diff(table.ids[order, 0]) == 0)
        first, second = order[repeats], order[repeats + 1]
        differs = np.flatnonzero((table.numbers[first] != table.numbers[second]).any(axis=1))
        if len(differs):
            earlier, row = table.lines[first[differs[0]]], second[differs[0]]
            complaint = f"{table.tag} {table.ids[row, 0]} has another value on line {earlier}."
            raise self.error(table, row, complaint)

    def add_offsets(self, table: Table) -> None:
        self.require_one_value_each(table)
        self.locating(table, lambda part: records.XYZ_XYZW.read(part.numbers))
        numbers = map(tuple, table.numbers.tolist())
        self.source.offsets.update(zip(table.ids[:, 0].tolist(), numbers, strict=True))

    def add_vertices(self, table: Table) -> None:
        role, encoding, extra = VERTICES[table.tag]
        self.require_one_value_each(table)

        def set_values(part: Table) -> None:
            values = encoding.read(part.numbers[:, : encoding.width])
            self.graph.set(Keys(family, np.ascontiguousarray(part.ids[:, 0])), values)

        family = self.keys(table, 0, role, encoding.space).family
        self.locating(table, set_values)
        if table.tag == records.OLD_POINT_TAG:
            self.graph.source = self.source = self.source._replace(point_tag=table.tag)
        if extra:
            extras = table._replace(numbers=table.numbers[:, encoding.width :])
            self.graph.source = self.source = self.source._replace(vertex_extras=extras)

    def noise(self, table: Table, edge: Edge, triangles: Floats) -> tuple[Noise, Floats]:
        """Also returns the triangles to write back, which differ only if they were repaired."""
        matrices = records.from_triangles(triangles, edge.size)
        if abs(triangles).max() > 1e150:
            row = abs(triangles).max(axis=1).argmax()
            raise self.error(table, row, f"the information of {table.tag} is too large to square.")
        roots, indefinite = information_roots(matrices)
        if indefinite.any():
            count = np.count_nonzero(np.broadcast_to(indefinite, len(table.lines)))
            if not self.repair_information:
                raise self.error(
                    table,
                    indefinite.argmax(),
                    f"{count:,} {table.tag} information matrices are indefinite; the first is "
                    "here. To set their negative eigenvalues to zero, pass "
                    "repair_information=True (--repair-information).",
                )
            self.graph.notes.append(f"Repaired {count:,} indefinite {table.tag} matrices.")
            repaired = records.to_triangles(roots.mT @ roots)
            triangles = np.where(indefinite[:, np.newaxis], repaired, triangles)
        if edge.encoding is records.SIM3_LOG:
            return Noise.sqrt_information(roots[..., records.SIM3_ORDER]), triangles
        return Noise.from_triangle(roots), triangles

    def offsets(self, table: Table) -> Any:
        used, first, inverse = np.unique(table.ids[:, -1], return_index=True, return_inverse=True)
        for label, row in zip(used.tolist(), first, strict=True):
            if label not in self.source.offsets:
                raise self.error(table, row, f"no {records.OFFSET_TAG} record has the id {label}.")
        numbers = np.array([self.source.offsets[label] for label in used.tolist()])
        return records.XYZ_XYZW.read(numbers if len(used) == 1 else numbers[inverse])

    def edges(self, table: Table, tag: str) -> tuple[Factors, list[NDArray[Any]]]:
        """The factors of a table laid out like `tag`'s, and the columns to write back."""
        edge = EDGES[tag]
        width = edge.encoding.width
        measured, triangles = table.numbers[:, :width], table.numbers[:, width:]
        if triangles.size == 0:
            triangles = records.to_triangles(np.eye(edge.size)[np.newaxis])
        noise, triangles = self.noise(table, edge, _distinct(triangles))
        arguments = [self.keys(table, k, *variable) for k, variable in enumerate(edge.variables)]
        data = [self.locating(table, lambda part: edge.encoding.read(part.numbers[:, :width]))]
        kept = [np.ascontiguousarray(measured), triangles]
        if edge.has_offset:
            data.append(self.offsets(table))
            kept.append(_distinct(table.ids[:, -1:]))
        as_logarithm = self.source.dialect == "gtsam" and edge.kind.relative_pose
        kind = motion.between if as_logarithm else edge.kind
        return kind(*arguments, *data, noise=noise), kept

    def add_edges(self, table: Table) -> None:
        self.add(table, *self.edges(table, table.tag))

    def add_switchables(self, table: Table) -> None:
        factors, kept = self.edges(table, records.SWITCHABLES[table.tag])
        self.add(table, switchable(factors, self.keys(table, 2, SWITCH, SCALAR)), kept)

    def add_maxmixes(self, table: Table) -> None:
        scales, numbers = np.hsplit(table.numbers, [1])
        if (bad := ~((scales > 1e-100) & (scales < 1))).any():
            raise self.error(
                table, bad.argmax(), f"the weight of {table.tag} must be between 1e-100 and 1."
            )
        factors, kept = self.edges(table._replace(numbers=numbers), records.MAXMIXES[table.tag])
        # Vertigo leaves the 1/2 out of its exponents. With these weights we choose as it does.
        scales = _distinct(scales)
        weights = scales ** np.array([0, -factors.form.residual.size / 4])
        parts = [factors, weakened(factors, scales)]
        self.add(table, mixture_of(parts, weights), [*kept, scales])

    def add_mixtures(self, table: Table) -> None:
        count, tag = int(table.ids[0, 2]), records.MIXTURES[table.tag]
        numbers = table.numbers.reshape(len(table.lines), count, -1)
        weights = np.ascontiguousarray(numbers[..., 0])
        if (bad := (weights <= 0).any(axis=1)).any():
            raise self.error(table, bad.argmax(), f"the weights of {table.tag} must be positive.")
        parts, kept = [], []
        for k in range(count):
            ids = table.ids[:, 3 + 2 * k : 5 + 2 * k]
            factors, own = self.edges(Table(table.tag, table.lines, ids, numbers[:, k, 1:]), tag)
            parts.append(factors)
            kept += own
        self.add(table, mixture_of(parts, _distinct(weights)), kept)

    def add_bearing_ranges(self, table: Table) -> None:
        variables = records.BEARING_RANGE_VARIABLES
        keys = [self.keys(table, k, *variable) for k, variable in enumerate(variables)]
        noise = self.locating(table, lambda part: Noise.sigma(part.numbers[:, 2:]))
        factors = landmarks.bearing_range_2d(*keys, *table.numbers[:, :2].T, noise=noise)
        self.add(table, factors, [table.numbers])

    def add_projections(self, tables: list[Table], dialect: str | None) -> None:
        from factree.io import g2o_cameras

        holders = [table for table in tables if table.tag in (records.LENS_TAG, records.CAMERA_TAG)]
        families, handles = {}, []
        for table in holders:
            self.require_one_value_each(table)
            families[table.tag] = g2o_cameras.add_cameras(self.graph, table, len(holders) == 1)
        for table in (table for table in tables if table.tag in _INTRINSICS):
            edge, (pixels, triangles) = records.PROJECTION, np.hsplit(table.numbers, [2])
            triangles = _distinct(triangles) if triangles.size else np.array([[1.0, 0.0, 1.0]])
            noise, _ = self.noise(table, edge, triangles)
            point, pose = (
                self.keys(table, k, *variable) for k, variable in enumerate(edge.variables)
            )
            family = families.get(_INTRINSICS[table.tag])
            camera = g2o_cameras.cameras_of(self.graph, family, table, self.path)
            handles.append(self.add(table, edge.kind(pose, camera, point, pixels, noise=noise), []))
        for table in (table for table in tables if table.tag == records.VIEW_TAG and handles):
            g2o_cameras.orient_views(self.graph, self.keys(table, 0, *edge.variables[1]), dialect)
        for handle in handles:
            g2o_cameras.leave_out_behind(self.graph, handle)

    def add(self, table: Table, factors: Factors, kept: list[NDArray[Any]]) -> Handle:
        factors.origin = Origin(str(self.path), table.tag)
        factors.columns += [table.lines[:, np.newaxis], *kept]
        return self.graph.add(factors)

    def fix(self, table: Table) -> None:
        """A pose and a point may have one id; the record then means the pose."""
        ids, left = table.ids[:, 0], np.ones(len(table.ids), np.bool_)
        for role in (POSE, POINT, SWITCH):
            if role in self.graph.tables:
                here = left & (self.graph.tables[role].find(np.ascontiguousarray(ids)) != NONE)
                self.graph.fix(self.graph.variables[role][ids[here]])
                left &= ~here
        if left.any():
            raise self.error(table, left.argmax(), f"no vertex or edge has the id {ids[left][0]}.")

    def anchor(self) -> None:
        """Fix the lowest pose of each connected part that has no fixed variable and no prior."""
        problem, graph = Problem.of(self.graph), self.graph
        anchored, ends = problem.flags & FIXED != 0, []
        for batch in plain_batches(problem.batches):
            slots = batch.members()
            if len(slots) == 1:
                anchored[slots[0]] = True
            else:
                ends.append(slots)
        if not ends:
            return
        poses = problem.families[POSE]
        lacks_value = problem.flags[poses.variables] & HAS_VALUE == 0  # such poses come last
        by_id = np.lexsort([poses.table.ids[: poses.count], lacks_value]) + poses.variables.start
        a, b = np.concatenate(ends, axis=1)
        forest = grow_forest(a, b, anchored, by_id.astype(np.int32))
        roots = forest.variables[forest.parents == NONE]
        if len(roots):
            keys = poses.keys(roots - poses.variables.start)
            graph.fix(keys)
            graph.notes.append(f"Fixed {keys}: nothing else anchors that part of the graph.")


def read_g2o(
    path: Path,
    chunks: Iterable[bytes],
    dialect: str | None,
    skip_unknown: bool,
    repair_information: bool,
) -> Graph:
    if dialect not in (None, *(known := get_args(Dialect))):
        raise InvalidValueError(f"The dialect must be one of {', '.join(known)}, not {dialect!r}.")
    tables, notes = read_tables(path, chunks, _GRAMMAR, skip_unknown)
    if not tables:
        raise FormatError(f"{path}: it holds no vertex or edge.")
    tables, choices = hypotheses.translate(path, tables, dialect)
    notes += choices + _note_missing_weights(path, tables)
    tables, choices = legacy.translate(path, tables, "g2o" if dialect == "g2opy" else dialect)
    builder = _Builder(path, "gtsam" if dialect == "gtsam" else "g2o", repair_information)
    builder.graph.notes += notes + choices
    steps = (
        ([records.OFFSET_TAG], builder.add_offsets),
        (VERTICES, builder.add_vertices),
        (EDGES, builder.add_edges),
        (records.SWITCHABLES, builder.add_switchables),
        (records.MAXMIXES, builder.add_maxmixes),
        (records.MIXTURES, builder.add_mixtures),
        ([records.BEARING_RANGE_TAG], builder.add_bearing_ranges),
    )
    for tags, add in steps:
        for table in tables:
            if table.tag in tags:
                add(table)
    has_cameras = any(table.tag in (*_INTRINSICS, *_INTRINSICS.values()) for table in tables)
    if has_cameras:
        builder.add_projections(tables, dialect)
    for table in tables:
        if table.tag == records.FIX_TAG:
            builder.fix(table)
    if not has_cameras:  # the Schur solvers need no anchor, and one pose would not hold the scale
        builder.anchor()
    return builder.graph


def _note_missing_weights(path: Path, tables: list[Table]) -> list[str]:
    notes, last_line = [], max(table.lines[-1] for table in tables)
    for table in tables:
        id_count, (full, *_), part = _SYNTAXES[table.tag]
        if table.numbers.shape[1] == full or part is not None:
            continue
        has_weighted = sum(other.tag == table.tag for other in tables) > 1
        if has_weighted and table.lines.tolist() == [last_line]:
            raise FormatError(
                f"{path}:{last_line}: {table.tag} needs {id_count + full} values like the others, "
                f"found {id_count + table.numbers.shape[1]}. Is the file cut short?"
            )
        notes.append(f"{len(table.lines):,} {table.tag} records have no information: unit weight.")
    return notes
