"""Builds a graph from a g2o, TORO or iSAM file."""

from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from factree.choices import Dialect
from factree.core.graph import Graph
from factree.errors import FormatError, InvalidValueError
from factree.io.g2o import hypotheses, legacy, records, variants
from factree.io.g2o.anchors import anchor
from factree.io.g2o.builder import Builder
from factree.io.g2o.records import EDGES, VERTICES
from factree.io.options import ReadOptions
from factree.io.text.tagged import Grammar, Table, merged, read_tables

_SYNTAXES = {**records.SYNTAXES, **variants.SYNTAXES, **legacy.SYNTAXES}
_SYNTAXES[hypotheses.TAG] = hypotheses.extended(_SYNTAXES[hypotheses.TAG])

# g2o's data records, and the other scans of the CARMEN logs that it takes them from.
_SENSOR_TAGS = frozenset(
    [
        *("VERTEX_TAG", "VERTEX_ELLIPSE", "ROBOTLASER1", "ROBOTLASER2", "FLASER", "RLASER"),
        *(f"RAWLASER{number}" for number in range(1, 5)),
    ]
)
_WITHOUT_INTRINSICS = (
    "EDGE_SE3_PROJECT_XYZ:EXPMAP",
    "EDGE_SE3_PROJECT_XYZONLYPOSE:EXPMAP",
    "EDGE_STEREO_SE3_PROJECT_XYZ:EXPMAP",
    "EDGE_STEREO_SE3_PROJECT_XYZONLYPOSE:EXPMAP",
    "EDGE_PROJECT_INVERSE_SIM3_XYZ:EXPMAP",
)
_GRAMMAR = Grammar(
    _SYNTAXES,
    ignored=_SENSOR_TAGS,
    irregular=variants.POINT_LISTS,
    refusals=dict.fromkeys(
        _WITHOUT_INTRINSICS, "cannot be evaluated: g2o does not save its camera's intrinsics."
    ),
)


def _require_whole_last_line(path: Path, tables: list[Table]) -> None:
    """Refuse a last line that is shorter than the others with its tag: the file was truncated."""
    last = max(tables, key=lambda table: table.lines[-1])
    syntax = _SYNTAXES[last.tag]
    found = last.numbers.shape[1]
    needed = max(table.numbers.shape[1] for table in tables if table.tag == last.tag)
    if len(last.lines) == 1 and found < needed and syntax.part is None:
        raise FormatError(
            f"{path}:{last.lines[0]}: {last.tag} needs {syntax.id_count + needed} values like the "
            f"others, found {syntax.id_count + found}. Is the file cut short?"
        )


def _note_missing_weights(tables: list[Table]) -> list[str]:
    return [
        f"{len(table.lines):,} {table.tag} records have no information: unit weight."
        for table in tables
        if (syntax := _SYNTAXES[table.tag]).part is None
        and table.numbers.shape[1] < syntax.number_counts[0]
    ]


def _tables(
    path: Path, chunks: Iterable[bytes], dialect: str | None, skip_unknown: bool
) -> tuple[list[Table], list[str], tuple[str, ...]]:
    """The file in g2o's present records, notes on how it was read, and the tags of sensor data."""
    tables, irregular, ignored, notes = read_tables(path, chunks, _GRAMMAR, skip_unknown)
    if not (tables or irregular):
        raise FormatError(f"{path}: it holds no vertex or edge.")
    for tag, count in ignored.items():
        notes.append(f"Passed over {count:,} {tag} records, which hold only sensor data.")
    tables, choices = hypotheses.translate(path, tables, dialect)
    if tables:
        _require_whole_last_line(path, tables)
    tables, assumptions = variants.translate(path, tables, irregular)
    notes += choices + assumptions + _note_missing_weights(tables)
    tables, choices = legacy.translate(path, tables, "g2o" if dialect == "g2opy" else dialect)
    named = {*VERTICES, *records.PARAMETER_WIDTHS}  # which edges look up, each in one table
    edges = [table for table in variants.with_priors_by_role(tables) if table.tag not in named]
    tables = merged(table for table in tables if table.tag in named) + edges
    return tables, notes + choices, tuple(ignored)


def read_g2o(path: Path, chunks: Iterable[bytes], options: ReadOptions) -> Graph:
    dialect = options.dialect
    if dialect not in (None, *(known := get_args(Dialect))):
        raise InvalidValueError(f"The dialect must be one of {', '.join(known)}, not {dialect!r}.")
    tables, notes, sensor_tags = _tables(path, chunks, dialect, options.skip_unknown)
    meaning = "gtsam" if dialect == "gtsam" else "g2o"
    builder = Builder(path, tables, meaning, options.repair_information)
    builder.graph.notes += notes
    builder.remember(sensor_tags=sensor_tags)
    builder.add_variables()
    pose_tags = {EDGES[table.tag].pose_tag for table in tables if table.tag in EDGES} - {""}
    is_bundle = False
    if pose_tags:
        from factree.io.g2o import cameras

        cameras.choose_release(builder, dialect)
        if is_bundle := cameras.is_bundle_adjustment(tables):
            cameras.add_projections(builder)
    if not is_bundle:  # which is written from its values
        with_extras = {tag for tag, vertex in VERTICES.items() if vertex.extra}
        builder.each(with_extras - {records.CAMERA_TAG} | pose_tags, builder.carry_vertices)
        builder.add_factors()
    builder.each([records.FIX_TAG], builder.fix)
    # The Schur solvers need no anchor, and one pose would not hold the scale.
    if options.anchors and not is_bundle:
        anchor(builder.graph)
    return builder.graph
