"""Translates MH-iSAM2's records, `EDGE2 i 1 j doubtful n` and n times `x y theta`, into g2o's."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from factree.core.mixture import MOST_HYPOTHESES, NULL_SCALE, NULL_WEIGHT
from factree.errors import FormatError
from factree.io.g2o.information import to_triangles
from factree.io.text.tagged import Syntax, Table

TAG = "EDGE2"

_UNIT = to_triangles(np.eye(3)[np.newaxis])[0]


def extended(syntax: Syntax) -> Syntax:
    """TORO's syntax for the tag, with the lengths that lists of hypotheses have."""
    counts = (3 + 3 * k for k in range(1, MOST_HYPOTHESES))
    return syntax._replace(number_counts=(*syntax.number_counts, *counts))


def _fits(table: Table) -> NDArray[np.bool_]:
    target, is_doubtful, count = table.numbers[:, :3].T
    width = table.numbers.shape[1]
    fits: NDArray[np.bool_] = (table.ids[:, 1] == 1) & (count == width // 3 - 1) & (count > 0)
    fits &= np.isin(is_doubtful, (0, 1)) & (target >= 0) & (target < 2**53) & (target % 1 == 0)
    return fits


def _translated(table: Table, *, has_null: bool) -> Table:
    ids = np.column_stack([table.ids[:, 0], table.numbers[:, 0].astype(np.uint64)])
    measured = table.numbers[:, 3:].reshape(len(ids), -1, 3)
    count = measured.shape[1] + has_null
    parts = np.empty((len(ids), count, 10))
    parts[..., 0] = 1.0
    parts[:, : measured.shape[1], 1:4] = measured
    parts[..., 4:] = _UNIT
    if count == 1:
        return Table("EDGE_SE2", table.lines, ids, parts[:, 0, 1:])
    if has_null:
        parts[:, -1] = parts[:, 0] * [NULL_WEIGHT, 1, 1, 1, *[NULL_SCALE] * 6]
    ids = np.column_stack([ids, np.full(len(ids), count, np.uint64), np.tile(ids, count)])
    return Table("EDGE_SE2_MIXTURE", table.lines, ids, parts.reshape(len(ids), -1))


def translate(
    path: Path, tables: list[Table], dialect: str | None
) -> tuple[list[Table], list[str]]:
    """The tables with g2o's records in place of these, and a note if there were any."""
    own = [table for table in tables if table.tag == TAG]
    fitting = sum(int(_fits(table).sum()) for table in own)
    is_listed = dialect not in ("toro", "isam", "covariance") and 2 * fitting > sum(
        len(table.lines) for table in own
    )
    for table in own:
        found = 2 + table.numbers.shape[1]
        if is_listed and not (fits := _fits(table)).all():
            raise FormatError(
                f"{path}:{table.lines[fits.argmin()]}: like the others, this {TAG} must be "
                "`i 1 j 0 n` or `i 1 j 1 n`, then n times `x y theta`. Is the file cut short?"
            )
        if not is_listed and found not in (5, 11):
            cut = " Is the file cut short?" * (found < 11)
            raise FormatError(
                f"{path}:{table.lines[0]}: {TAG} needs 11 values, found {found}.{cut}"
            )
    if not is_listed:
        return tables, []
    translated = [table for table in tables if table.tag != TAG]
    for table in own:
        # MH-iSAM2 gives odometry no null hypothesis.
        has_null = (table.numbers[:, 1] == 1) & (table.numbers[:, 0] != table.ids[:, 0] + 1)
        translated += [
            _translated(table.take(has_null == choice), has_null=choice)
            for choice in (False, True)
            if (has_null == choice).any()
        ]
    return translated, [
        f"Read {fitting:,} {TAG} records as MH-iSAM2's lists of hypotheses. They have no "
        "information: unit weight."
    ]
