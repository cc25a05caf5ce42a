"""A solve as a differentiable function of PyTorch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from factree.core.graph import Graph
from factree.core.variables import Keys
from factree.errors import MissingPackageError
from factree.learning import ArrayLayer, Input

try:
    import torch
except ImportError as error:
    raise MissingPackageError("factree.torch needs PyTorch: pip install torch") from error


def _arrays(tensors: Sequence[Any]) -> list[Any]:
    return [tensor.detach().to("cpu", torch.float64).numpy() for tensor in tensors]


class _Solve(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, solver: ArrayLayer, *tensors: Any) -> Any:
        output, context.states = solver.forward(*_arrays(tensors))
        context.solver = solver
        context.save_for_backward(*tensors)
        device = tensors[0].device if tensors else None
        return torch.as_tensor(output, device=device)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, slopes: Any) -> tuple[Any, ...]:
        tensors = context.saved_tensors
        found = context.solver.backward(context.states, *_arrays([slopes, *tensors]))
        pairs = zip(found, tensors, strict=True)
        return None, *(torch.as_tensor(array).to(tensor) for array, tensor in pairs)


def layer(
    graph: Graph, inputs: Sequence[Input], output: Keys, *, initialize: bool = True
) -> Callable[..., Any]:
    """A function from a tensor for each of `inputs` to the solved values of `output`."""
    solver = ArrayLayer(graph, inputs, output, initialize)

    def solve(*arguments: Any) -> Any:
        tensors = [
            given if torch.is_tensor(given) else torch.tensor(given, dtype=torch.float64)
            for given in arguments
        ]
        shapes = solver.full_shapes([tensor.shape for tensor in tensors])
        return _Solve.apply(solver, *map(torch.broadcast_to, tensors, shapes))

    return solve
