"""Checks that a solve can run on a GPU, and says why if it cannot."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from factree.batch.system import PlacedSystem
from factree.errors import DeviceError, InvalidValueError, LimitError

LINEAR_SOLVERS = ("auto", "dense-schur", "iterative-schur", "conjugate-gradients")


def require_gpu() -> None:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            f'device="cuda" needs CuPy, which could not be imported ({error}). Install the build '
            "for your version of CUDA, such as cupy-cuda13x."
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f'device="cuda" needs an NVIDIA GPU and its driver, and CuPy found none ({error}).'
        ) from error


@contextlib.contextmanager
def gpu(linear_solver: str, ordering: object) -> Iterator[Callable[..., PlacedSystem]]:
    """Gives the `place` of `solve_placed`, for a solve within the block."""
    if linear_solver not in LINEAR_SOLVERS:
        raise InvalidValueError(
            f"On a GPU, linear_solver must be one of {', '.join(LINEAR_SOLVERS)}, "
            f"not {linear_solver!r}."
        )
    if not (isinstance(ordering, str) and ordering == "auto"):
        raise InvalidValueError("A solve on a GPU finds its own order, so it takes no ordering.")
    require_gpu()

    import cupy

    from factree.cuda.system import CudaSystem

    try:
        yield functools.partial(CudaSystem, linear_solver)
    except cupy.cuda.memory.OutOfMemoryError as error:
        advice = 'linear_solver="iterative-schur" or ' if linear_solver == "dense-schur" else ""
        raise LimitError(
            f'The GPU has too little free memory for this graph. {error} Use {advice}device="cpu".'
        ) from None
