"""Writes each variable's covariance as a row of CSV."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from factree.core.variables import Keys
from factree.io.streams import replacing
from factree.runtime.arrays import Floats


def write_covariances(path: Path, covariances: Sequence[tuple[Keys, Floats]]) -> None:
    """The columns are the family, the id and the upper triangle; a smaller block leaves gaps."""
    size = max((blocks.shape[-1] for _, blocks in covariances), default=0)
    rows, columns = np.triu_indices(size)
    with replacing(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["family", "id", *map("c_{}_{}".format, rows, columns)])
        for keys, blocks in covariances:
            has = columns < blocks.shape[-1]
            cells = np.full((len(blocks), len(rows) + 2), None)
            cells[:, 0] = keys.family.name
            cells[:, 1] = keys.ids.tolist()
            cells[:, 2:][:, has] = blocks[:, rows[has], columns[has]]
            writer.writerows(cells.tolist())
        text.detach()
