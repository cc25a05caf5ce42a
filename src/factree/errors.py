"""Every exception that factree raises on purpose."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class FactreeError(Exception):
    """Base class: the message names the cause, the place and, where there is one, the cure."""


class InvalidValueError(FactreeError, ValueError):
    """A number is NaN, infinite or out of range, or a matrix is no rotation."""


class ShapeError(FactreeError, ValueError):
    """An array does not have the shape that its place needs."""


class VariableTypeError(FactreeError, TypeError):
    """A variable or value is not of the type that its place needs."""


class NoiseError(FactreeError, ValueError):
    """A noise model is missing, or its matrix is not a covariance or an information matrix."""


class UnknownVariableError(FactreeError, LookupError):
    """A variable is not in the graph or solution."""


class UnknownStateError(FactreeError, LookupError):
    """A discrete variable has no such state."""


class ImpossibleEvidenceError(FactreeError, ValueError):
    """A discrete model gives the evidence probability zero."""


class CycleError(FactreeError, ValueError):
    """A variable of a Bayes net is its own ancestor."""


class MissingValueError(FactreeError, LookupError):
    """A variable has no value, and none follows from its factors."""


class HandleError(FactreeError, LookupError):
    """A handle names factors of another graph, or factors that were removed."""


class TraceError(FactreeError, TypeError):
    """A residual or retraction does something that cannot be compiled."""


class NumericalError(FactreeError, ArithmeticError):
    """A residual or its derivative is not finite at the starting values."""


class UnderconstrainedError(FactreeError, ArithmeticError):
    """The factors do not determine some variable. `findings` are those of `ft.diagnose`."""

    def __init__(self, message: str, findings: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.findings = findings


class FormatError(FactreeError, ValueError):
    """A file cannot be read as a graph, or a graph cannot be written in a format."""


class LimitError(FactreeError, MemoryError):
    """The input is past a documented limit, or its solve would not fit in memory."""


class DeviceError(FactreeError, RuntimeError):
    """The device that was asked for is not there, or cannot solve this graph."""


class MissingPackageError(FactreeError, ImportError):
    """A feature needs one of the optional packages."""


class RankError(FactreeError, RuntimeError):
    """MPI is not there, its ranks disagree, or another rank raised an exception of its own."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a solve. `solution` holds the last accepted values."""

    def __init__(self, solution: Any) -> None:
        super().__init__("the solve was interrupted")
        self.solution = solution


def within_memory(job: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a public call. Checks ahead count only its main arrays, so one that nearly fits passes
    them. It then gets the same kind of error."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **options: P.kwargs) -> T:
            try:
                return function(*args, **options)
            except LimitError:
                raise
            except MemoryError as error:
                refusal = out_of_memory(job, error)
            raise refusal  # from here, so that no traceback keeps the job's arrays alive

        return call

    return decorate


def out_of_memory(job: str, error: MemoryError) -> LimitError:
    detail = f" ({error})" if str(error) else ""
    return LimitError(f"{job} needs more memory than there is{detail}.")
