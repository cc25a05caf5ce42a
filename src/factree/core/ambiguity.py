"""`np.ndarray` does not say whether two axes are a matrix, or a vector for each factor."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.expr import Tape
from factree.core.annotations import Parameter
from factree.core.residual import Signature, flatten
from factree.core.tracing import result_on
from factree.errors import ShapeError
from factree.geometry.spaces import Mat, Vec

if TYPE_CHECKING:
    from factree.core.factor import FactorKind

_TALLEST_TRIED = 16


def _residual_length(kind: "FactorKind", signature: Signature) -> int | None:
    """None if the function fails, or returns a matrix, as one for vectors does by broadcasting."""
    if kind.untraced:
        return None
    try:
        result = result_on(Tape(), kind, signature)
    except Exception:
        return None
    parts = result if isinstance(result, list | tuple) else [result]
    return None if any(np.ndim(part) > 1 for part in parts) else len(flatten(result, kind.name))


@functools.lru_cache(256)
def _suits_a_matrix(kind: "FactorKind", signature: Signature, slot: int, rows: int) -> bool:
    spaces = list(signature.spaces)
    columns = spaces[slot].size
    if rows > _TALLEST_TRIED or columns > _TALLEST_TRIED:
        return False
    spaces[slot] = Mat(rows, columns)
    length = _residual_length(kind, signature._replace(spaces=tuple(spaces)))
    if length is None:
        return False
    # With a row for the matrix, `H @ p - z` keeps its length only because the number is broadcast.
    return 1 < rows == columns or 1 < length == _residual_length(kind, signature)


def refuse_ambiguous_arrays(
    kind: "FactorKind",
    signature: Signature,
    parameters: Sequence[Parameter],
    columns: Sequence[NDArray[Any]],
) -> None:
    """Rows are factors if other arguments have as many, and the function takes no such matrix."""
    unclear = [
        slot
        for slot, parameter in enumerate(parameters)
        if np.ndarray in parameter.accepts
        and isinstance(signature.spaces[slot], Vec)
        and not signature.is_variable[slot]
        and columns[slot].ndim > 1
    ]
    for slot in unclear:
        *batch, rows, width = shape = columns[slot].shape
        counts = [c.shape[:-1] for k, c in enumerate(columns) if k not in unclear]
        is_confirmed = all(
            any(len(own) == len(shape) - 1 and length in (1, own[axis]) for own in counts)
            for axis, length in enumerate(shape[:-1])
        )
        if not is_confirmed or (
            not batch and rows and _suits_a_matrix(kind, signature, slot, rows)
        ):
            raise ShapeError(
                f"`{parameters[slot].name}` of {kind.name} has shape {shape}, and np.ndarray does "
                f"not say what its rows are. Annotate it with ft.Mat({rows}, {width}) for a "
                f"matrix, or with ft.Vec({width}) for a vector in each factor."
            )
