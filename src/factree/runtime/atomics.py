"""Atomic operations on the words of an array of int64, for use in kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.runtime.kernel import inline
from factree.runtime.libc import yield_core
from factree.runtime.simd import INTEGER, Code, intrinsic


@intrinsic(INTEGER)
def load(code: Code, words: Any, index: Any) -> Any:
    return code.builder.load_atomic(code.pointer(words, index), "acquire", 8)


@intrinsic(INTEGER)
def fetch_add(code: Code, words: Any, index: Any, amount: Any) -> Any:
    return code.builder.atomic_rmw("add", code.pointer(words, index), amount, "acq_rel")


@intrinsic(INTEGER)
def compare_exchange(code: Code, words: Any, index: Any, old: Any, new: Any) -> Any:
    """Store `new` if the word is `old`. Returns what it was."""
    outcome = code.builder.cmpxchg(code.pointer(words, index), old, new, "acq_rel", "acquire")
    return code.builder.extract_value(outcome, 0)


@inline
def wait_until(words: NDArray[np.int64], index: int, target: int) -> None:
    """Spin until the word has reached `target`."""
    while load(words, index) < target:
        yield_core()
