"""Places in a flat array that holds lists one after another."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def spans_of(starts: NDArray[Any], lengths: NDArray[Any], step: int = 1) -> NDArray[Any]:
    """Where each item is, for lists that have `lengths` items `step` apart from `starts` on."""
    offsets = (starts - step * (lengths.cumsum() - lengths)).repeat(lengths)
    places: NDArray[Any] = np.arange(0, step * len(offsets), step) + offsets
    return places
