"""A solve as a differentiable function of JAX arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factree.core.graph import Graph
from factree.core.variables import Keys
from factree.errors import MissingPackageError
from factree.learning.inputs import Input
from factree.learning.layer import ArrayLayer

try:
    import jax
except ImportError as error:
    raise MissingPackageError("factree.jax needs JAX: pip install jax") from error

_WORD = np.uint32  # JAX may have no doubles, and the solved values must keep all their bits


def _call(function: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
    return jax.pure_callback(function, shapes, *arguments, vmap_method="sequential")


def layer(
    graph: Graph, inputs: Sequence[Input], output: Keys, *, initialize: bool = True
) -> Callable[..., Any]:
    """A function from an array for each of `inputs` to the solved values of `output`."""
    solver = ArrayLayer(graph, inputs, output, initialize)

    def forward(*arrays: Any) -> tuple[Any, Any]:
        batch = solver.batch_shape([array.shape for array in arrays])
        dtype = jax.numpy.result_type(float)

        def on_host(*own: Any) -> tuple[Any, Any]:
            values, states = solver.forward(*own)
            return values.astype(dtype), states.view(_WORD)

        shapes = (
            jax.ShapeDtypeStruct(batch + solver.output_shape, dtype),
            jax.ShapeDtypeStruct((*batch, 2 * solver.state_size), _WORD),
        )
        values, words = _call(on_host, shapes, *arrays)
        return values, (words, arrays)

    def backward(saved: Any, slopes: Any) -> Any:
        def on_host(words: Any, by_output: Any, *own: Any) -> tuple[Any, ...]:
            found = solver.backward(np.array(words).view(np.float64), by_output, *own)
            return tuple(d.astype(array.dtype) for d, array in zip(found, own, strict=True))

        words, arrays = saved
        shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
        return _call(on_host, shapes, words, slopes, *arrays)

    differentiable = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
    differentiable.defvjp(forward, backward)

    def solve(*arguments: Any) -> Any:
        arrays = [jax.numpy.asarray(given, float) for given in arguments]
        shapes = solver.full_shapes([array.shape for array in arrays])
        return differentiable(*map(jax.numpy.broadcast_to, arrays, shapes))

    return solve
