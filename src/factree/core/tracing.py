"""Traces a factor's function, and again whenever a value that it reads from outside has changed."""

from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from factree.autodiff.captured import Captured
from factree.autodiff.expr import ParametricTape, Tape
from factree.autodiff.program import Program
from factree.core.residual import Residual, Signature, call_traced, flatten
from factree.errors import FormatError, LimitError, TraceError, VariableTypeError
from factree.geometry.spaces import MOST_COMPONENTS

if TYPE_CHECKING:
    from factree.core.factor import FactorKind

# Constants give the best code, but each set of them is compiled. After so many, they become data.
_MOST_SETS_COMPILED = 4


class Trace(NamedTuple):
    residual: Residual
    constants: tuple[float, ...]  # its last argument, if they are data
    captured: Captured  # it holds while these are unchanged


def result_on(tape: Tape, kind: "FactorKind", signature: Signature) -> Any:
    """What the function returns for the tape's inputs."""
    spaces = enumerate(signature.spaces)
    arguments = [space.wrap(tape.inputs(port, space.size)) for port, space in spaces]
    return call_traced(kind.function, arguments, kind.name)


def require_few_unknowns(kind: "FactorKind", signature: Signature) -> None:
    pairs = zip(signature.spaces, signature.is_variable, strict=True)
    if sum(space.dim for space, is_variable in pairs if is_variable) > 2 * MOST_COMPONENTS:
        raise LimitError(f"{kind.name} has over {2 * MOST_COMPONENTS:,} unknowns in one factor.")


class Tracer:
    """The traces of a function for one signature. Equal ones are one `Residual`."""

    def __init__(self, kind: "FactorKind", signature: Signature) -> None:
        require_few_unknowns(kind, signature)
        if signature.has_grids and kind.relative_pose:
            raise VariableTypeError(f"{kind.name} takes a grid, so it cannot have relative_pose=.")
        self._kind = kind
        self._signature = signature
        self._residuals: dict[tuple[str, int], Residual] = {}
        self._last: Trace | None = None

    def current(self) -> Trace:
        """For the values that the function sees now."""
        last = self._last
        if last is None or not last.captured.is_unchanged():
            last = self._last = self.trace(
                is_parametric=len(self._residuals) >= _MOST_SETS_COMPILED
            )
        return last

    def trace(self, *, is_parametric: bool) -> Trace:
        kind = self._kind
        signature = self._signature
        captured = Captured([kind.function, *(space.manifold for space in signature.spaces)])
        tape = ParametricTape(len(signature.spaces)) if is_parametric else Tape()
        terms = list(map(tape.operand, flatten(result_on(tape, kind, signature), kind.name)))
        if not terms:
            raise TraceError(f"{kind.name} returns an empty residual.")
        constants = tuple(tape.constants) if isinstance(tape, ParametricTape) else ()
        if len(constants) > MOST_COMPONENTS:
            return self.trace(is_parametric=False)
        return Trace(self.residual(Program(0, [terms]).listing(), constants), constants, captured)

    def residual(self, listing: str, constants: tuple[float, ...]) -> Residual:
        if (key := (listing, len(constants))) not in self._residuals:
            made = Residual(self._kind, self._signature, listing, constants)
            made.tracer = self
            self._residuals.setdefault(key, made)
        return self._residuals[key]


def require_one_trace_each(residuals: set[Residual]) -> None:
    """A file names a factor's function, from which loading gets one trace."""
    uses = Counter((own.kind, own.signature) for own in residuals if own.has_function)
    for (kind, _), count in uses.items():
        if count > 1:
            raise FormatError(
                f"{kind.name} reads values from outside, which differed between its factors. "
                "To save those, pass such values as arguments."
            )
