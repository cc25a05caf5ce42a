"""A solve as a differentiable function of PyTorch tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from factree.core.graph import Graph
from factree.core.variables import Keys
from factree.errors import InvalidValueError, MissingPackageError, VariableTypeError
from factree.learning.inputs import Input
from factree.learning.layer import ArrayLayer

try:
    import torch
except ImportError as error:
    raise MissingPackageError("factree.torch needs PyTorch: pip install torch") from error


def _arrays(tensors: Sequence[Any]) -> list[Any]:
    return [tensor.detach().to("cpu", torch.float64).numpy() for tensor in tensors]


def _mapped(function: Any, size: int, axes: Sequence[int | None], solver: Any, tensors: Any) -> Any:
    """For `torch.func.vmap`: its axis becomes one more of the batch."""
    moved = [
        tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes, strict=True)
    ]
    results = function.apply(solver, *moved)
    return results, (0,) * len(results)


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    """A node of its own, since PyTorch would otherwise take its derivatives for zero."""

    @staticmethod
    def forward(solver: ArrayLayer, states: Any, slopes: Any, *tensors: Any) -> tuple[Any, ...]:
        found = solver.backward(*_arrays([states, slopes, *tensors]))
        pairs = zip(found, tensors, strict=True)
        return tuple(torch.as_tensor(array).to(tensor) for array, tensor in pairs)

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Any) -> None:
        """There is nothing to keep."""

    @staticmethod
    def backward(context: Any, *slopes: Any) -> NoReturn:
        raise InvalidValueError("A factree layer has only first derivatives.")

    @staticmethod
    def vmap(info: Any, axes: Any, solver: ArrayLayer, *tensors: Any) -> Any:
        return _mapped(_Backward, info.batch_size, axes[1:], solver, tensors)


class _Solve(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(solver: ArrayLayer, *tensors: Any) -> tuple[Any, Any]:
        output, states = solver.forward(*_arrays(tensors))
        device = tensors[0].device if tensors else None
        return torch.as_tensor(output, device=device), torch.as_tensor(states)

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Any) -> None:
        context.solver, *tensors = inputs
        _, states = outputs
        context.mark_non_differentiable(states)
        context.save_for_backward(states, *tensors)

    @staticmethod
    def backward(context: Any, slopes: Any, _: Any) -> tuple[Any, ...]:
        states, *tensors = context.saved_tensors
        return None, *_Backward.apply(context.solver, states, slopes, *tensors)

    @staticmethod
    def vmap(info: Any, axes: Any, solver: ArrayLayer, *tensors: Any) -> Any:
        return _mapped(_Solve, info.batch_size, axes[1:], solver, tensors)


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
        if any(tensor.is_complex() for tensor in tensors):
            raise VariableTypeError("A factree layer takes real numbers, not complex ones.")
        shapes = solver.full_shapes([tensor.shape for tensor in tensors])
        output, _ = _Solve.apply(solver, *map(torch.broadcast_to, tensors, shapes))
        return output

    return solve
