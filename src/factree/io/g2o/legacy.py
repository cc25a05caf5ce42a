"""Translates the records of TORO and iSAM into g2o's. One tag has several meanings in them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from factree.errors import FormatError
from factree.geometry.rotation import SO3
from factree.io.g2o.information import (
    for_quaternion_error,
    from_triangles,
    inverse_covariances,
    is_not_definite,
    to_triangles,
    triangle_count,
)
from factree.io.g2o.records import VERTICES, with_no_offset
from factree.io.text.tagged import SIGNED, Syntax, Table
from factree.runtime.arrays import Floats

MEANINGS = {
    "g2o": "information matrices in g2o's order",
    "toro": "information matrices in TORO's order",
    "isam": "square-root information, as iSAM writes it",
    "covariance": "covariances",
}

# g2o's tag, and the count of numbers.
_VERTEX_TAGS = {
    "VERTEX": ("VERTEX_SE2", 3),
    "VERTEX2": ("VERTEX_SE2", 3),
    "VERTEX3": ("VERTEX_SE3:QUAT", 6),
}

# g2o's tag, the count of numbers in the measurement, and the size of the matrix.
_EDGE_TAGS = {
    "EDGE": ("EDGE_SE2", 3, 3),
    "EDGE2": ("EDGE_SE2", 3, 3),
    "ODOMETRY": ("EDGE_SE2", 3, 3),
    "LANDMARK": ("EDGE_SE2_XY", 2, 2),
    "LANDMARK2": ("EDGE_SE2_XY", 2, 2),
    "EDGE3": ("EDGE_SE3:QUAT", 6, 6),
    "POINT3": ("EDGE_SE3_TRACKXYZ", 3, 3),
}

SYNTAXES = {
    **{tag: Syntax(1, (count,), id_style=SIGNED) for tag, (_, count) in _VERTEX_TAGS.items()},
    "EQUIV": Syntax(2),
    **{
        tag: Syntax(2, (count + triangle_count(size), count), id_style=SIGNED)
        for tag, (_, count, size) in _EDGE_TAGS.items()
    },
}


def _shape(tag: str) -> tuple[str, int, int]:
    return _EDGE_TAGS["EDGE2" if tag == "EDGE_SE2" else tag]


def _information(table: Table, dialect: str) -> Floats:
    """The information matrices with translation first, if the file is in that dialect."""
    target, count, size = _shape(table.tag)
    triangles = table.numbers[:, count:]
    if dialect == "isam":
        roots = from_triangles(triangles, size, symmetric=False)
        return roots.swapaxes(-1, -2) @ roots
    if dialect == "covariance":
        return inverse_covariances(triangles, size)[0]
    if dialect == "toro" and target == "EDGE_SE2":  # xx xy yy tt xt yt
        triangles = triangles[:, [0, 1, 4, 2, 5, 3]]
    matrices = from_triangles(triangles, size)
    return np.roll(matrices, 3, axis=(1, 2)) if dialect == "toro" and size == 6 else matrices


def _count_not_definite(table: Table, dialect: str) -> int:
    if dialect == "isam":  # every triangle has a square; only its diagonal can rule it out
        _, count, size = _shape(table.tag)
        roots = from_triangles(table.numbers[:, count:], size)
        return int((np.diagonal(roots, axis1=1, axis2=2) == 0).any(axis=1).sum())
    matrices = _information(table, "g2o" if dialect == "covariance" else dialect)
    return int(is_not_definite(matrices).sum())


def _candidates(weighted: Sequence[Table], has_vertices: bool) -> list[str]:
    """The dialects that the file may be in; more than one if nothing tells them apart."""
    tags = {table.tag for table in weighted}
    odometry = [table for table in weighted if table.tag == "ODOMETRY"]
    if odometry:  # either reading of the heading's entry must give a sigma under one radian
        candidates = ["covariance" if np.median(odometry[0].numbers[:, -1]) < 1 else "isam"]
    elif tags & {"EDGE", "EDGE2"}:
        candidates = ["toro", "g2o", "isam"]
    elif "EDGE3" in tags:  # g2o, RTAB-Map and MRPT all write translation first
        candidates = ["g2o", "isam"]
    else:
        candidates = ["g2o", "isam"] if has_vertices and "EDGE_SE2" in tags else ["isam"]
    failures = {d: sum(_count_not_definite(table, d) for table in weighted) for d in candidates}
    if len(candidates) > 1 and "EDGE_SE2" not in tags:
        # A few bad matrices do not make a file with vertices iSAM's, whose roots always pass.
        most = max(sum(len(table.lines) for table in weighted) / 2, min(failures.values()))
        fitting = [d for d in candidates if failures[d] <= most]
        candidates = [d for d in fitting if (d == "isam") != has_vertices] or fitting
    fewest = min(failures[d] for d in candidates)
    candidates = [d for d in candidates if failures[d] == fewest]
    first, *others = candidates
    differ = [
        dialect
        for dialect in others
        if not all(
            np.array_equal(_information(t, first), _information(t, dialect)) for t in weighted
        )
    ]
    return [first, *differ]


def _with_quaternion(numbers: Floats) -> Floats:
    return np.hstack([numbers[:, :3], SO3.from_rpy(numbers[:, 3:6]).to_xyzw()])


def translated_vertices(table: Table) -> Table:
    numbers = _with_quaternion(table.numbers) if table.tag == "VERTEX3" else table.numbers
    return table._replace(tag=_VERTEX_TAGS[table.tag][0], numbers=numbers)


def translated_edges(path: Path, table: Table, dialect: str | None) -> Table:
    tag, count, size = _shape(table.tag)
    if table.numbers.shape[1] == count:
        information = np.broadcast_to(np.eye(size), (len(table.lines), size, size))
    elif dialect == "covariance" and (bad := _count_not_definite(table, dialect)):
        raise FormatError(
            f"{path}: {bad:,} {table.tag} records, read as covariances, are not positive definite. "
            "If they are something else, pass dialect= (--dialect)."
        )
    else:
        information = _information(table, dialect or "g2o")
    measured = table.numbers[:, :count]
    if size == 6:
        measured = _with_quaternion(measured)
        information = for_quaternion_error(information)
    return Table(tag, table.lines, table.ids, np.hstack([measured, to_triangles(information)]))


def _with_unsigned_ids(tables: list[Table]) -> tuple[list[Table], list[str]]:
    """RTAB-Map gives its landmarks negative ids. They get those of its g2o export."""
    signed = [table.ids.view(np.int64) for table in tables if table.tag in SYNTAXES]
    if all(ids.min() >= 0 for ids in signed):
        return tables, []
    last = np.uint64(max(0, *(ids.max() for ids in signed)))
    tables = [
        table._replace(ids=np.where(table.ids.view(np.int64) < 0, last - table.ids, table.ids))
        if table.tag in SYNTAXES
        else table
        for table in tables
    ]
    return tables, [f"Ids cannot be negative, so each id -k became {last} + k."]


def translate(
    path: Path, tables: list[Table], dialect: str | None
) -> tuple[list[Table], list[str]]:
    """The tables with g2o's records in place of the others, and notes on the choices made."""
    tables, notes = _with_unsigned_ids(tables)
    edges = [table for table in tables if table.tag in _EDGE_TAGS]
    # Some files give iSAM's records g2o's tag; beside iSAM's landmarks, that tag is in doubt too.
    if dialect in ("toro", "isam", "covariance") or any(
        t.tag.startswith("LANDMARK") for t in edges
    ):
        edges += [table for table in tables if table.tag == "EDGE_SE2"]
    weighted = [table for table in edges if table.numbers.shape[1] > _shape(table.tag)[1]]
    if weighted and dialect not in MEANINGS:
        has_vertices = any(table.tag in _VERTEX_TAGS or table.tag in VERTICES for table in tables)
        dialect, *others = candidates = _candidates(weighted, has_vertices)
        if others:
            choices = "; ".join(f"{name} ({MEANINGS[name]})" for name in candidates)
            raise FormatError(
                f"{path}:{weighted[0].lines[0]}: the weights of {weighted[0].tag} can be read in "
                f"several ways. Pass dialect= (--dialect) with one of: {choices}."
            )
        tags = " and ".join(sorted({table.tag for table in weighted}))
        notes.append(f"Chose the dialect {dialect}: {tags} records hold {MEANINGS[dialect]}.")

    translated = []
    for table in tables:
        if table.tag == "EQUIV":
            notes.append(
                f"Left out {len(table.lines):,} EQUIV records. They hold no measurement: TORO uses "
                "them only on request, to merge poses that an edge already joins."
            )
        elif table.tag in _VERTEX_TAGS:
            translated.append(translated_vertices(table))
        elif any(table is edge for edge in edges):
            own = translated_edges(path, table, dialect)
            translated += (
                with_no_offset(own, tables + translated) if table.tag == "POINT3" else [own]
            )
        else:
            translated.append(table)
    return translated, notes
