"""The types of arrays that all kernels share."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int32]
Mask: TypeAlias = NDArray[np.bool_]

NONE = -1  # in the place of an index

# glibc keeps freed blocks for reuse up to the largest size that it has unmapped, and this one is
# never touched. Otherwise each solve of a few thousand poses spends a third of its time on faults.
np.empty(16 << 20, np.uint8)
