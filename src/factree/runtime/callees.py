"""What kernels can call. These are only descriptions until a kernel is compiled."""

from collections.abc import Callable
from typing import Any


class Subroutine:
    """A Python function that Numba compiles."""

    def __init__(self, function: Callable[..., Any], is_inline: bool) -> None:
        self.py_func = function
        self.is_inline = is_inline


class Intrinsic:
    """A Python function that writes LLVM instructions, as `simd.intrinsic` describes."""

    def __init__(self, function: Callable[..., Any], returns: Any) -> None:
        self.py_func = function
        self.returns = returns
