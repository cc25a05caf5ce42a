"""Reads the types of a residual's parameters, and finds the type of each argument of a call."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from factree.core.grid import Grid, GridSpace
from factree.core.variables import Keys, Variables
from factree.errors import ShapeError, VariableTypeError
from factree.geometry.checks import as_array
from factree.geometry.manifold import Manifold
from factree.geometry.spaces import Mat, Space, Vec, space_of

_OF_ANY_SIZE: dict[Any, str] = {
    Vec: "a vector",
    Mat: "a matrix",
    np.ndarray: "an array",
    GridSpace: "an ft.Grid",
}


class Parameter(NamedTuple):
    name: str
    accepts: tuple[Any, ...]  # spaces, manifold classes, or `_OF_ANY_SIZE`; empty for any type
    shared: TypeVar | None  # parameters with one type variable must get one type

    def admits(self, space: Space) -> bool:
        return not self.accepts or any(
            space == kind
            or kind is type(space)
            or (kind is np.ndarray and isinstance(space, Vec | Mat))
            or (isinstance(kind, type) and issubclass(space.manifold or object, kind))
            for kind in self.accepts
        )

    def wanted(self) -> str:
        names = (_OF_ANY_SIZE.get(k) or getattr(k, "__name__", k) for k in self.accepts)
        return " or ".join(map(str, names))


def _accepted(annotation: Any) -> tuple[Any, ...]:
    annotation = getattr(annotation, "__value__", annotation)  # what a type alias stands for
    origin = typing.get_origin(annotation)
    if annotation in (inspect.Parameter.empty, Any) or isinstance(annotation, TypeVar):
        return ()
    if origin in (typing.Union, types.UnionType):
        return tuple(kind for member in typing.get_args(annotation) for kind in _accepted(member))
    if np.ndarray in (annotation, origin):
        return (np.ndarray,)
    if annotation is Grid:
        return (GridSpace,)
    if annotation in (Vec, Mat):
        return (annotation,)
    if isinstance(annotation, type) and issubclass(annotation, Manifold):
        return (annotation,)
    return (space_of(annotation),)


def read_parameters(function: Callable[..., Any], names: dict[str, Any]) -> list[Parameter]:
    """`names` are the local names where the function was defined, for postponed annotations."""
    parameters = []
    for name, parameter in inspect.signature(
        function, locals=names, eval_str=True
    ).parameters.items():
        where = f"Parameter `{name}` of {function.__name__}"
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            raise VariableTypeError(f"{where}: a factor's parameters must be positional.")
        if name in ("noise", "loss"):
            raise VariableTypeError(f"{where}: that name is taken by the call's `{name}=`.")
        annotation = parameter.annotation
        try:
            accepts = _accepted(annotation)
        except VariableTypeError as error:
            raise VariableTypeError(f"{where}: {error}") from None
        shared = annotation if isinstance(annotation, TypeVar) else None
        parameters.append(Parameter(name, accepts, shared))
    return parameters


def own_space(argument: Any) -> Space | None:
    """The type that an argument carries with it. Bare numbers have none."""
    if isinstance(argument, Keys):
        return argument.family.space
    if isinstance(argument, Grid):
        return GridSpace(argument)
    if isinstance(argument, list | tuple) and argument:
        argument = argument[0]
    return space_of(type(argument)) if isinstance(argument, Manifold) else None


def _space_of_numbers(parameter: Parameter, argument: Any, what: str) -> Space:
    if isinstance(argument, Variables):
        raise VariableTypeError(f"{what} is a whole family. Index it: {argument.name}[ids].")
    if parameter.accepts == (GridSpace,):
        raise VariableTypeError(f"{what} must be one ft.Grid, not {type(argument).__name__}.")
    if parameter.accepts == (Mat,):
        if len(shape := as_array(argument, what).shape) < 2:
            raise ShapeError(f"{what} must be a matrix, not of shape {shape}.")
        return Mat(*shape[-2:])
    if Vec in parameter.accepts or np.ndarray in parameter.accepts:
        shape = as_array(argument, what).shape
        if not shape:
            raise ShapeError(f"{what} must be a vector, not a single number.")
        return Vec(shape[-1])
    if len(parameter.accepts) == 1:
        return space_of(parameter.accepts[0])
    raise VariableTypeError(
        f"{what} is bare numbers, and the parameter does not say of which type. "
        "Annotate it, for example with ft.Scalar or ft.Vec3."
    )


def argument_spaces(
    factor_name: str, parameters: Sequence[Parameter], arguments: Sequence[Any]
) -> tuple[Space, ...]:
    own = [own_space(argument) for argument in arguments]
    shared: dict[TypeVar | None, Space] = {}
    for parameter, space in zip(parameters, own, strict=True):
        if space is not None and parameter.shared is not None:
            shared.setdefault(parameter.shared, space)
    spaces = []
    for parameter, argument, space in zip(parameters, arguments, own, strict=True):
        what = f"`{parameter.name}` of {factor_name}"
        common = shared.get(parameter.shared)
        space = space or common or _space_of_numbers(parameter, argument, what)
        if not parameter.admits(space) or space != (common or space):
            given = f"{argument} is" if isinstance(argument, Keys) else "the value given is"
            raise VariableTypeError(
                f"{what} must be {common or parameter.wanted()}, but {given} {space}."
            )
        spaces.append(space)
    return tuple(spaces)
