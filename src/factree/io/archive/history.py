"""A solve's iterations as an array, in saved solutions and checkpoints."""

from collections.abc import Sequence

import numpy as np

from factree.io.archive.container import require
from factree.nonlinear.minimizer import Iteration
from factree.runtime.arrays import Floats


def history_rows(history: Sequence[Iteration]) -> Floats:
    return np.array(history, np.float64).reshape(-1, 5)


def history_from(rows: Floats) -> list[Iteration]:
    require(np.array_equal(rows[:, 0], np.arange(len(rows)) + 1), "its history")
    return [
        Iteration(int(number), cost, predicted_decrease, bool(is_accepted), seconds)
        for number, cost, predicted_decrease, is_accepted, seconds in rows.tolist()
    ]
