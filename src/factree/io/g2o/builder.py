"""Makes the variables and factors of a graph from tables of g2o's records."""

from collections.abc import Callable, Container
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import Factors, Origin
from factree.core.graph import Graph
from factree.core.group import Handle
from factree.core.mixture import mixture_of, weakened
from factree.core.noise import Noise, information_roots
from factree.core.switch import switchable
from factree.core.variables import Ids, Keys, Variables
from factree.errors import FactreeError, FormatError
from factree.factors import g2o, landmarks, motion
from factree.geometry.spaces import SCALAR, Space
from factree.io.g2o import records
from factree.io.g2o.information import from_triangles, to_triangles
from factree.io.g2o.records import EDGES, OFFSET, POSE, SWITCH, VERTICES, Edge, Lookup
from factree.io.g2o.source import Source
from factree.io.text.tagged import Table
from factree.runtime.arrays import NONE, Floats

T = TypeVar("T")


def ids_in_role(tables: list[Table], role: str) -> Ids:
    """The ids to which plain edges give that role, with repeats."""
    columns = (
        table.ids[:, column]
        for table in tables
        if table.tag in EDGES
        for column, (own, _) in enumerate(EDGES[table.tag].variables)
        if own == role
    )
    return np.concatenate([np.empty(0, np.uint64), *columns])


def _is_isotropic(triangles: Floats) -> bool:
    """Whether the first two of three errors weigh alike, and are tied to no other."""
    return bool((triangles[:, 0] == triangles[:, 3]).all() and not triangles[:, [1, 2, 4]].any())


def _distinct(rows: NDArray[Any]) -> NDArray[Any]:
    """One row if all are the same, as a simulated file's weights are."""
    # A view of one row would keep the file's whole table in memory.
    return rows[:1].copy() if (rows == rows[0]).all() else np.ascontiguousarray(rows)


class Builder:
    def __init__(
        self, path: Path, tables: list[Table], dialect: str, repair_information: bool
    ) -> None:
        self.path = path
        self.tables = tables
        self.repair_information = repair_information
        self.graph = Graph()
        self.graph.source = self.source = Source(dialect, {}, None, inverts_views=False)

    def remember(self, **fields: Any) -> None:
        self.graph.source = self.source = self.source._replace(**fields)

    def carry(self, table: Table) -> None:
        self.remember(tables=(*self.source.tables, table))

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
        first = order[repeats]
        second = order[repeats + 1]
        differs = np.flatnonzero((table.numbers[first] != table.numbers[second]).any(axis=1))
        if len(differs):
            earlier = table.lines[first[differs[0]]]
            row = second[differs[0]]
            complaint = f"{table.tag} {table.ids[row, 0]} has another value on line {earlier}."
            raise self.error(table, row, complaint)

    def add_parameters(self, table: Table) -> None:
        self.require_one_value_each(table)
        if table.numbers.shape[1] >= records.XYZ_XYZW.width:
            self.locating(table, lambda part: records.XYZ_XYZW.read(part.numbers[:, :7]))
        if table.tag == records.OFFSET_TAG:
            numbers = map(tuple, table.numbers.tolist())
            self.source.offsets.update(zip(table.ids[:, 0].tolist(), numbers, strict=True))
        else:
            self.carry(table.take(np.unique(table.ids, return_index=True)[1]))

    def set_values(self, table: Table, role: str) -> None:
        encoding = VERTICES[table.tag].encoding
        family = self.keys(table, 0, role, encoding.space).family

        def set_some(part: Table) -> None:
            values = encoding.read(part.numbers[:, : encoding.width])
            self.graph.set(Keys(family, np.ascontiguousarray(part.ids[:, 0])), values)

        self.locating(table, set_some)

    def add_vertices(self, table: Table) -> None:
        role = VERTICES[table.tag].role
        self.require_one_value_each(table)
        if role == POSE and len(offsets := ids_in_role(self.tables, OFFSET)):
            is_offset = np.isin(table.ids[:, 0], offsets)
            if (both := is_offset & np.isin(table.ids[:, 0], ids_in_role(self.tables, POSE))).any():
                complaint = "edges take this vertex both for a pose and for a sensor's offset."
                raise self.error(table, both.argmax(), complaint)
            if is_offset.any():
                self.set_values(table.take(is_offset), OFFSET)
            table = table.take(~is_offset)
        if len(table.lines):
            self.set_values(table, role)

    def carry_vertices(self, table: Table) -> None:
        """Keep the vertices' tags and the numbers after their values, to write them back."""
        extras = table.numbers[:, VERTICES[table.tag].encoding.width :].copy()
        self.carry(table._replace(ids=table.ids.copy(), numbers=extras))

    def noise(self, table: Table, edge: Edge, triangles: Floats) -> tuple[Noise, Floats]:
        """Also returns the triangles to write back, which differ only if they were repaired."""
        matrices = from_triangles(triangles, edge.size)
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
            repaired = to_triangles(roots.swapaxes(-1, -2) @ roots)
            triangles = np.where(indefinite[:, np.newaxis], repaired, triangles)
        if edge.encoding is records.SIM3_LOG:
            return Noise.sqrt_information(roots[..., records.SIM3_ORDER]), triangles
        return Noise.from_triangle(roots), triangles

    def look_up(self, table: Table, lookup: Lookup) -> Floats:
        """The numbers of the record that each edge names, or of the one that all do."""
        wanted = _distinct(table.ids[:, lookup.id_column])
        holder = next((other for other in self.tables if other.tag == lookup.tag), None)
        known = np.empty(0, np.uint64) if holder is None else holder.ids[:, 0]
        if (absent := ~np.isin(wanted, known)).any() or holder is None:
            complaint = f"no {lookup.tag} record has the id {wanted[absent][0]}."
            raise self.error(table, absent.argmax(), complaint)
        order = np.argsort(known, kind="stable")
        return holder.numbers[order[known[order].searchsorted(wanted)]]

    def arguments(self, table: Table, edge: Edge) -> list[Any]:
        """The arguments for the edge's factor function."""
        width = edge.encoding.width
        keys = [self.keys(table, k, *variable) for k, variable in enumerate(edge.variables)]
        measured = self.locating(table, lambda part: edge.encoding.read(part.numbers[:, :width]))
        if edge.pose_tag == records.VIEW_TAG and edge.encoding is records.XYZ_XYZW:
            measured = measured.inverse() if self.source.inverts_views else measured
        data: list[Any] = []
        for lookup in edge.lookups:
            numbers = self.look_up(table, lookup)
            if lookup.read is not None:
                data += lookup.read(numbers)
            elif numbers[:, :3].any():
                self.graph.notes.append(f"As in g2o, the offset of {table.tag} has no effect.")
        return [*keys, measured, *data]

    def weights(self, table: Table, edge: Edge) -> tuple[Noise, Floats]:
        triangles = table.numbers[:, edge.encoding.width :]
        if triangles.size == 0:
            triangles = to_triangles(np.eye(edge.size)[np.newaxis])
        return self.noise(table, edge, _distinct(triangles))

    def edges(self, table: Table, tag: str) -> tuple[Factors, list[NDArray[Any]]]:
        """The factors of a table laid out like `tag`'s, and the columns to write back."""
        edge = EDGES[tag]
        kind = EDGES[tag].kind
        noise, triangles = self.weights(table, edge)
        kept = [np.ascontiguousarray(table.numbers[:, : edge.encoding.width]), triangles]
        if edge.parameter_count:
            kept.append(_distinct(table.ids[:, -edge.parameter_count :]))
        if self.source.dialect == "gtsam" and kind in (g2o.edge_se2, g2o.edge_se3):
            kind = motion.between
        if edge.isotropic_kind is not None and _is_isotropic(triangles):
            kind = edge.isotropic_kind
        return kind(*self.arguments(table, edge), noise=noise), kept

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
        count = int(table.ids[0, 2])
        tag = records.MIXTURES[table.tag]
        numbers = table.numbers.reshape(len(table.lines), count, -1)
        weights = np.ascontiguousarray(numbers[..., 0])
        if (bad := (weights <= 0).any(axis=1)).any():
            raise self.error(table, bad.argmax(), f"the weights of {table.tag} must be positive.")
        parts = []
        kept = []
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

    def each(self, tags: Container[str], step: Callable[[Table], None]) -> None:
        for table in self.tables:
            if table.tag in tags:
                step(table)

    def add_variables(self) -> None:
        self.each(records.PARAMETER_WIDTHS, self.add_parameters)
        self.each(VERTICES, self.add_vertices)

    def add_factors(self) -> None:
        self.each(EDGES, self.add_edges)
        self.each(records.SWITCHABLES, self.add_switchables)
        self.each(records.MAXMIXES, self.add_maxmixes)
        self.each(records.MIXTURES, self.add_mixtures)
        self.each([records.BEARING_RANGE_TAG], self.add_bearing_ranges)

    def add(self, table: Table, factors: Factors, kept: list[NDArray[Any]]) -> Handle:
        factors.origin = Origin(str(self.path), table.tag)
        factors.columns = replace(factors.columns, line=table.lines[:, np.newaxis], kept=kept)
        return self.graph.add(factors)

    def fix(self, table: Table) -> None:
        """A pose and a point may have one id; the record then means the pose."""
        ids = table.ids[:, 0]
        left = np.ones(len(table.ids), np.bool_)
        for role in records.ROLES:
            if role in self.graph.tables:
                here = left & (self.graph.tables[role].find(np.ascontiguousarray(ids)) != NONE)
                self.graph.fix(self.graph.variables[role][ids[here]])
                left &= ~here
        if left.any():
            raise self.error(table, left.argmax(), f"no vertex or edge has the id {ids[left][0]}.")
