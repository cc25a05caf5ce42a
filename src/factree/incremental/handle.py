"""What a smoother's `add` returns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class LiveHandle:
    """Names factors of a smoother, and of its saved copies. Index it for some of them."""

    __slots__ = ("lineage", "name", "serials")

    def __init__(self, name: str, lineage: str, serials: NDArray[np.int64] | int) -> None:
        self.name = name
        self.lineage = lineage
        self.serials = serials

    def __len__(self) -> int:
        return len(np.atleast_1d(self.serials))

    def __getitem__(self, index: Any) -> "LiveHandle":
        return LiveHandle(self.name, self.lineage, np.atleast_1d(self.serials)[index])

    def __repr__(self) -> str:
        return f"<handle of {np.size(self.serials):,} {self.name} factors>"
