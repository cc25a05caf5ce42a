"""Hashes of factors that do not depend on which rank holds them, or in what order."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.backends.mpi.routes import scrambled
from factree.core.problem import Batch
from factree.core.variables import Ids

_WORDS_AT_ONCE = 1 << 15


def row_hashes(label: str, columns: Iterable[NDArray[Any]], count: int) -> Ids:
    """Columns hold numbers of eight bytes, in `count` rows or in one for all."""
    hashes = np.full(count, int.from_bytes(hashlib.sha256(label.encode()).digest()[:8]), np.uint64)
    for column in columns:
        salts = scrambled(np.arange(1, column.shape[1] + 1, dtype=np.uint64))
        words = np.broadcast_to(column.view(np.uint64), (count, len(salts)))
        step = _WORDS_AT_ONCE // len(salts) + 1
        for rows in (slice(first, first + step) for first in range(0, count, step)):
            for_row = np.einsum("ij->i", scrambled(words[rows] + salts))
            hashes[rows] = scrambled(hashes[rows] + for_row)
    return hashes


def factor_hashes(batch: Batch) -> Ids:
    """Of each factor's name, variables, data, noise and loss."""
    families = (*batch.families, None, None)
    loss = batch.form.loss
    names = [family.table.family.name if family else "" for family in batch.families]
    label = " ".join([batch.form.residual.name, loss.__name__ if loss else "", *names])
    columns = (
        column if family is None else family.table.ids[column]
        for family, column in zip(families, batch.columns.inputs, strict=True)
    )
    return row_hashes(label, columns, batch.count)
