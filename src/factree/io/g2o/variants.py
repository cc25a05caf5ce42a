"""Translates the other forms that g2o's records have, by release or by writer, into one."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from factree.core.variables import Ids
from factree.errors import FormatError
from factree.io.g2o import legacy, records
from factree.io.g2o.builder import ids_in_role
from factree.io.g2o.information import from_triangles, to_triangles, triangle_count
from factree.io.g2o.records import POINT, POSE, VERTICES
from factree.io.text.plain import read_numbers
from factree.io.text.tagged import IrregularRecord, Syntax, Table
from factree.runtime.arrays import Floats

SYNTAXES = {
    "VERTEX_SE3": Syntax(1, (7, 6)),  # with a quaternion, or with Euler angles
    "EDGE_SE3": Syntax(2, (28, 27, 7, 6)),
    "VERTEX_PLANE": Syntax(1, (7, 4)),
    records.CAMERA_TAG: Syntax(1, (12, 7)),
    "EDGE_SE3_PLANE_CALIB": Syntax(3, (13, 10)),
    "PARAMS_STEREOCAMERACALIB": Syntax(1, (12,)),
}

# A pose with any count of points, and the size of each.
POINT_LISTS = {"EDGE_SE2_LOTSOFXY": 2, "EDGE_SE3_LOTSOF_XYZ": 3}

# RTAB-Map has one tag for a prior on the position of a pose or a point. This is the tag, the role
# that g2o means by it, the other role, and that one's tag.
_PRIORS = {
    "EDGE_POINTXYZ_PRIOR": (POINT, POSE, "EDGE_SE3_PRIORXYZ"),
    "EDGE_PRIOR_SE2_XY": (POSE, POINT, "EDGE_PRIOR_XY"),
}

_ALONG_SURFACE = 0.01  # the weight that g2o gives a match's error there, against 1 across it


def _inserting(table: Table, place: int, numbers: tuple[float, ...]) -> Table:
    return table._replace(numbers=np.insert(table.numbers, [place] * len(numbers), numbers, axis=1))


def _with_default_extras(table: Table) -> Table:
    return _inserting(table, table.numbers.shape[1], VERTICES[table.tag].extra)


def _with_surface_weights(table: Table) -> Table:
    normals = table.numbers[:, 3:6, np.newaxis]
    with np.errstate(over="ignore"):  # such information is refused later, with its line
        information = _ALONG_SURFACE * np.eye(3) + (
            1 - _ALONG_SURFACE
        ) * normals * normals.swapaxes(-1, -2)
    return table._replace(numbers=np.hstack([table.numbers, to_triangles(information)]))


# By tag and count of numbers.
_TRANSLATIONS: dict[tuple[str, int], Callable[[Table], Table]] = {
    ("VERTEX_SE3", 6): lambda table: legacy.translated_vertices(table._replace(tag="VERTEX3")),
    ("VERTEX_SE3", 7): lambda table: table._replace(tag="VERTEX_SE3:QUAT"),
    ("EDGE_SE3", 7): lambda table: table._replace(tag="EDGE_SE3:QUAT"),
    ("EDGE_SE3", 28): lambda table: table._replace(tag="EDGE_SE3:QUAT"),
    ("EDGE_SE3", 6): lambda table: table._replace(tag="EDGE3"),
    ("EDGE_SE3", 27): lambda table: legacy.translated_edges(
        Path(), table._replace(tag="EDGE3"), "g2o"
    ),
    ("VERTEX_PLANE", 4): _with_default_extras,
    (records.CAMERA_TAG, 7): _with_default_extras,
    ("EDGE_SE3_PLANE_CALIB", 10): lambda table: _inserting(
        table, 4, VERTICES["VERTEX_PLANE"].extra
    ),
    ("EDGE_V_V_GICP", 12): _with_surface_weights,
    ("PARAMS_STEREOCAMERACALIB", 12): lambda table: table._replace(  # no edge uses its baseline
        tag="PARAMS_CAMERACALIB", numbers=table.numbers[:, :-1]
    ),
}


def _point_list(path: Path, record: IrregularRecord) -> tuple[Ids, Floats]:
    """A row for each point: its pose and itself, then its measurement and information.

    The library has `pose points || n measurement information`; g2opy has a count before each list.
    """
    tag, line, text = record
    size = POINT_LISTS[tag]
    head, bars, tail = text.partition(b"||")
    numbers = read_numbers(path, [head + b" " + tail], line)
    first_id = 0 if bars else 1
    id_count = len(head.split()) if bars else numbers.values[:1].clip(0, len(text)).sum()
    count = int(id_count) - 1
    width = size * count
    start = first_id + count + 2
    end = start + width + first_id
    if count < 1 or len(numbers.values) != end + triangle_count(width):
        raise FormatError(
            f"{path}:{line}: the counts in {tag} do not match its values. Is the file cut short?"
        )
    pose, *points = numbers.integers(slice(first_id, start - 1), 2**53, "an id")
    (information,) = from_triangles(numbers.values[np.newaxis, end:], width)
    own = np.arange(count)
    blocks = information.reshape(count, size, count, size)[own, :, own]
    if np.count_nonzero(blocks) < np.count_nonzero(information):
        raise FormatError(
            f"{path}:{line}: the information of {tag} ties its points to each other. Only "
            "independent points are read."
        )
    measured = numbers.values[start : start + width].reshape(count, size)
    ids = np.array([[pose, point] for point in points], np.uint64)
    return ids, np.hstack([measured, to_triangles(blocks)])


def translate(
    path: Path, tables: list[Table], irregular: list[IrregularRecord]
) -> tuple[list[Table], list[str]]:
    """The tables in the forms of `records`, and notes on what was assumed."""
    translated = []
    notes = []
    for table in tables:
        form = table.tag, table.numbers.shape[1]
        translated.append(_TRANSLATIONS[form](table) if form in _TRANSLATIONS else table)
        if form == (records.CAMERA_TAG, 7):
            notes.append(
                f"{len(table.lines):,} {table.tag} records have no intrinsics, so they get g2o's "
                "default: a focal length of 300, the centre (320, 320) and a baseline of 0.1."
            )
    for tag, size in POINT_LISTS.items():
        if own := [record for record in irregular if record.tag == tag]:
            ids, numbers = zip(*(_point_list(path, record) for record in own), strict=True)
            lines = np.repeat([record.line for record in own], list(map(len, ids)))
            table = Table("EDGE_SE2_XY", lines, np.concatenate(ids), np.concatenate(numbers))
            translated += (
                [table]
                if size == 2
                else records.with_no_offset(table._replace(tag="EDGE_SE3_TRACKXYZ"), translated)
            )
            notes.append(f"Read {len(own):,} {tag} records as an edge for each of their points.")
    return translated, notes


def _declared_ids(tables: list[Table], role: str) -> Ids:
    vertices = (t.ids[:, 0] for t in tables if t.tag in VERTICES and VERTICES[t.tag].role == role)
    return np.concatenate([ids_in_role(tables, role), *vertices])


def with_priors_by_role(tables: list[Table]) -> list[Table]:
    """With the tag of each prior on a position that suits the vertex which has its id."""
    found = []
    others = [table for table in tables if table.tag not in _PRIORS]
    for table in tables:
        if table.tag not in _PRIORS:
            found.append(table)
            continue
        role, other_role, other_tag = _PRIORS[table.tag]
        is_other = np.isin(table.ids[:, 0], _declared_ids(others, other_role))
        is_other &= ~np.isin(table.ids[:, 0], _declared_ids(others, role))
        found += table.take(~is_other), table.take(is_other)._replace(tag=other_tag)
    return [table for table in found if len(table.lines)]
