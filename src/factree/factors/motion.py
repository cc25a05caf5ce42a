"""Priors and relative measurements, on variables of any type."""

from typing import Any, TypeVar

from factree.core.factor import factor
from factree.errors import VariableTypeError
from factree.geometry.manifold import LieGroup, Manifold

T = TypeVar("T")


def _difference(reference: Any, value: Any) -> Any:
    return reference.local(value) if isinstance(reference, Manifold) else value - reference


def follow(start: Any, motion: Any) -> Any:
    return start @ motion if isinstance(start, LieGroup) else start + motion


def reverse(motion: Any) -> Any:
    if isinstance(motion, LieGroup):
        return motion.inverse()
    if isinstance(motion, Manifold):
        raise VariableTypeError(f"between needs a group, and {type(motion).__name__} is none.")
    return -motion


@factor(guess={"value": lambda measured: measured})
def prior(value: T, measured: T) -> Any:
    """A variable is near `measured`: (measured.inverse() @ value).log(), or value - measured."""
    return _difference(measured, value)


@factor(relative_pose="measured")
def between(a: T, b: T, measured: T) -> Any:
    """b as seen from a: (measured.inverse() @ a.inverse() @ b).log(), or b - a - measured."""
    return _difference(measured, follow(reverse(a), b))


@factor(relative_pose="measured", odometry=True)
def odometry(a: T, b: T, measured: T) -> Any:
    """`between`, declaring that b comes next after a on a trajectory, whatever their ids."""
    return between.function(a, b, measured)
