"""Checks that a solve can run on a GPU, and says why if it cannot."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from factree.backends.cuda.resources import require_gpu
from factree.errors import InvalidValueError, LimitError
from factree.nonlinear.linear_solver import LinearSolver

LINEAR_SOLVERS = ("auto", "dense-schur", "iterative-schur", "conjugate-gradients")


@contextlib.contextmanager
def gpu(linear_solver: str, ordering: object) -> Iterator[Callable[..., LinearSolver]]:
    """Gives what makes linear solvers on the GPU, for a solve within the block."""
    if linear_solver not in LINEAR_SOLVERS:
        raise InvalidValueError(
            f"On a GPU, linear_solver must be one of {', '.join(LINEAR_SOLVERS)}, "
            f"not {linear_solver!r}."
        )
    if not (isinstance(ordering, str) and ordering == "auto"):
        raise InvalidValueError("A solve on a GPU finds its own order, so it takes no ordering.")
    require_gpu()

    import cupy

    from factree.backends.cuda.system import CudaSolver

    try:
        yield functools.partial(CudaSolver, linear_solver)
    except cupy.cuda.memory.OutOfMemoryError as error:
        advice = 'linear_solver="iterative-schur" or ' if linear_solver == "dense-schur" else ""
        raise LimitError(
            f'The GPU has too little free memory for this graph. {error} Use {advice}device="cpu".'
        ) from None
