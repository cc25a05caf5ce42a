"""Finds factors by what they say, since a graph may have been edited, copied or read again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Batch, Problem


def _ids(batch: Batch) -> list[NDArray[np.uint64]]:
    return [family.table.ids[rows] for family, rows in batch.variables]


def _contents(batch: Batch) -> list[bytes]:
    """Each factor's ids, data and noise."""
    columns = batch.columns.map(lambda c: np.broadcast_to(c, (batch.count, c.shape[1])))
    arguments = zip(batch.families, columns.arguments, strict=True)
    data = [*(column for family, column in arguments if not family), columns.noise]
    rows = np.column_stack([*_ids(batch), *(column.view(np.uint64) for column in data)])
    return [row.tobytes() for row in rows]


def without(problem: Problem, unwanted: Sequence[Batch]) -> Problem:
    """The problem less one factor that is equal to each unwanted one, as far as it has them."""
    batches = list(problem.batches)
    for other in unwanted:
        remaining = Counter(_contents(other))
        other_ids = _ids(other)
        for run, batch in enumerate(batches):
            if batch.group.key[:2] != other.group.key[:2]:
                continue
            is_kept = np.ones(batch.count, np.bool_)
            alike = np.flatnonzero(np.all(list(map(np.isin, _ids(batch), other_ids)), axis=0))
            for row, content in zip(alike.tolist(), _contents(batch.take(alike)), strict=True):
                if remaining[content]:
                    remaining[content] -= 1
                    is_kept[row] = False
            if not is_kept.all():
                batches[run] = batch.take(np.flatnonzero(is_kept))
    return replace(problem, batches=[batch for batch in batches if batch.count])
