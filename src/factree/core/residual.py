"""A residual traced for one set of argument types, and the kernels that follow from the trace.

Every kernel reads these ports: the arguments, the noise, the loss's scale, a weight.
"""

import contextlib
import functools
import gc
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from factree.autodiff import expr
from factree.autodiff.derivatives import Gradient, gradients, gradients_at_zero, substitute
from factree.autodiff.expr import Expr, Tape, Term
from factree.autodiff.interception import intercept_numpy
from factree.autodiff.launch import Compiled, Port, compile_program
from factree.autodiff.program import Program, first_output
from factree.core.grid import GridSpace, TracedGrid
from factree.errors import TraceError
from factree.geometry.manifold import Manifold
from factree.geometry.spaces import Space, Vec

if TYPE_CHECKING:
    from factree.core.factor import FactorKind
    from factree.core.loss import Loss

T = TypeVar("T")
Evaluation: TypeAlias = Literal["cost", "weight", "residual", "whitened"]  # with no derivatives
Output: TypeAlias = Literal[Evaluation, "jacobian", "hessian"]
Relation: TypeAlias = Literal["==", "<=", ">="]

CONSTANTS = "the constants"  # the name of an argument, which no parameter can have

# Products in one unrolled Hessian. Past this, compiling takes longer than a loop would lose.
_MOST_UNROLLED_PRODUCTS = 2500


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A wide factor has so many nodes that the collector would take a third of deriving it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def flatten(value: Any, what: str) -> list[Term]:
    """The scalars in a number, an array, or a list or tuple of those."""
    if isinstance(value, list | tuple):
        return [term for item in value for term in flatten(item, what)]
    if isinstance(value, np.ndarray):
        return flatten(value.ravel().tolist(), what)
    if isinstance(value, Expr | float | int | np.floating | np.integer):
        return [expr.number(value)]
    advice = " Return its .log()." if isinstance(value, Manifold) else ""
    raise TraceError(f"{what} must return numbers, not {type(value).__name__}.{advice}")


def call_traced(function: Callable[..., Any], arguments: Sequence[Any], what: str) -> Any:
    try:
        with np.errstate(all="ignore"), intercept_numpy():
            return function(*arguments)
    except TraceError as error:
        raise TraceError(f"In {what}: {error}") from error
    except IndexError as error:
        if "valid indices" in str(error) or "used as indices" in str(error):  # NumPy's words
            raise TraceError(
                f"In {what}: An index must be an integer that is known while tracing. To look "
                "up a traced position, use ft.Grid. In place of a mask, use ft.where."
            ) from error
        raise
    except (TypeError, ValueError) as error:
        if isinstance(error.__cause__, TraceError):  # NumPy wraps what a conversion raises
            raise TraceError(f"In {what}: {error.__cause__}") from error
        raise


def trace_step(
    space: Space, value: Sequence[Term], step: Sequence[Term], shift: bool
) -> list[Term]:
    what = f"{space}.retract"
    return flatten(
        call_traced(functools.partial(space.step, shift=shift), (value, step), what), what
    )


def step_slopes(tape: Tape, space: Space, value: Sequence[Term], shift: bool) -> list[Gradient]:
    """The derivative of each stored component by a step, at a step of zero."""
    step = tape.inputs(-1, space.dim)
    slopes = gradients_at_zero(trace_step(space, value, step, shift), step)
    constants = [
        term
        for gradient in slopes
        for node in (gradient.values(), *(n.operands for n in expr.walk(gradient.values())))
        for term in node
        if not isinstance(term, Expr)
    ]
    if not all(map(math.isfinite, constants)):
        raise TraceError(
            f"{space}.retract has no derivative at a step of zero. "
            "Use ft.where to switch to a series for small steps."
        )
    return slopes


def dot(left: Sequence[Term], right: Sequence[Term]) -> Term:
    return functools.reduce(expr.add, [0.0, *map(expr.mul, left, right)])


def square_rows(rows: Sequence[Sequence[Term]]) -> list[Term]:
    """The record of a matrix M: the lower triangle of M' M, by rows."""
    columns = list(zip(*rows, strict=True))
    return [dot(a, b) for index, a in enumerate(columns) for b in columns[: index + 1]]


def whiten(
    tape: Tape, port: int, is_diagonal: bool, rows: Sequence[Sequence[Term]], scale: Term
) -> list[list[Term]]:
    """`scale` times the noise's root, which is read from `port`, times a matrix."""
    size = len(rows)
    root = (expr.mul(scale, tape.input(port, column)) for column in itertools.count())
    whitened = []
    for first in range(size):
        band = rows[first : first + 1 if is_diagonal else size]
        weights = [next(root) for _ in band]
        whitened.append([dot(weights, column) for column in zip(*band, strict=True)])
    return whitened


def cost_and_weight(
    tape: Tape, square: Term, port: int, loss: "type[Loss] | None"
) -> tuple[Term, Term]:
    """Of a whitened square. `port` has the loss's scale, and the next one the factor's weight.

    The weight returned is what the loss leaves of the factor's information.
    """
    rho = square
    slope: Term = 1.0
    if loss is not None:
        stand_in = tape.input(-2, 0)
        name = loss.__name__
        (rho,) = flatten(call_traced(loss.rho, (stand_in, tape.input(port, 0)), name), name)
        (gradient,) = gradients([rho], {stand_in.index: {0: 1.0}})
        rho, slope = substitute([rho, gradient.get(0, 0.0)], {stand_in.index: square})
        is_negative = expr.apply("lt", slope, 0.0)  # by rounding, where it is flat
        slope = expr.where(is_negative, 0.0, slope)
    weight = tape.input(port + 1, 0)
    return expr.mul(0.5, expr.mul(weight, rho)), expr.mul(weight, slope)


class Signature(NamedTuple):
    """One choice of types and of variables for a factor's function."""

    names: tuple[str, ...]
    spaces: tuple[Space, ...]
    is_variable: tuple[bool, ...]

    @property
    def has_grids(self) -> bool:
        return any(isinstance(space, GridSpace) for space in self.spaces)


class Residual:
    """One trace of a factor kind's function.

    With `constants`, it has one more argument than its function: a vector of data that stands for
    the numbers in the trace. Those given are a sample of it.
    """

    has_function = True  # False for linear factors, which have ports of their own
    calls_python = False  # True for those declared with traced=False
    tracer: object = None  # which lasts as long as its traces are in use

    def __init__(
        self,
        kind: "FactorKind",
        signature: Signature,
        listing: str,
        constants: tuple[float, ...] = (),
    ) -> None:
        self.kind = kind
        self.name = kind.name
        self.signature = signature
        self.listing = listing
        self.constants = constants
        self.names = list(signature.names)
        self.spaces = signature.spaces
        if constants:
            self.names.append(CONSTANTS)
            self.spaces += (Vec(len(constants)),)
        self.variable_slots = np.flatnonzero(signature.is_variable).tolist()
        self.dims = tuple(self.spaces[slot].dim for slot in self.variable_slots)
        self.tape = Tape()
        self.inputs = [self.tape.inputs(port, space.size) for port, space in enumerate(self.spaces)]
        self.terms = first_output(listing, self.tape)
        self.size = len(self.terms)
        self._derived: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """With its trace, since the values that the function reads may differ on loading."""
        return _restored, (self.kind, self.signature, self.listing, self.constants)

    def called_on(self, arguments: Sequence[Any]) -> list[Term]:
        """Its terms inside another trace."""
        given = [
            flatten(a.components if isinstance(a, Manifold | TracedGrid) else a, "")
            for a in arguments
        ]
        pairs = zip(itertools.chain(*self.inputs), itertools.chain(*given), strict=True)
        return substitute(self.terms, {node.index: term for node, term in pairs})

    def derived(self, make: Callable[..., T], *args: Any) -> T:
        """`make(self, *args)`, computed once."""
        key = make, args
        if key not in self._derived:
            self._derived[key] = make(self, *args)
        result: T = self._derived[key]
        return result

    @functools.cached_property
    def code_key(self) -> tuple[Any, ...]:
        """Residuals of one kind that differ only in their grids share it, and so their code."""
        spaces = tuple(
            space.name if isinstance(space, GridSpace) else space for space in self.spaces
        )
        return self.listing, spaces, self.signature.is_variable

    def compile(
        self,
        diagonal_noise: bool,
        loss: "type[Loss] | None",
        output: Output,
        shifts: tuple[bool, ...],
    ) -> Compiled:
        key = self.code_key, diagonal_noise, loss, output, shifts
        if key not in self.kind.kernels:
            with _without_collection():
                outputs = Form(self.fresh(), diagonal_noise, loss).outputs(output, shifts)
                self.kind.kernels[key] = compile_program(
                    Program(len(self.spaces) + 3, outputs, frozenset(self.variable_slots))
                )
        code: Compiled = self.kind.kernels[key]
        return code

    def input_ports(self, ports: list[Port], shifts: tuple[bool, ...]) -> list[Port]:
        """What its kernels read, given the arguments, noise, loss's scale and weight."""
        ports = list(ports)
        for slot, space in enumerate(self.spaces):
            if isinstance(space, GridSpace):
                ports[slot] = Port(space.grid.description)
        return ports

    def fresh(self) -> "Residual":
        """A copy with a tape of its own, to derive a kernel on.

        Nodes are ordered by age, so a shared tape would let the code, and so the last bit of its
        results, depend on which kernels had been derived before.
        """
        return Residual(self.kind, self.signature, self.listing, self.constants)

    def jacobian(self, shifts: Sequence[bool], terms: Sequence[Term] = ()) -> list[list[Term]]:
        """By rows. `shifts` says for each variable whether it moves by `shift`, not `retract`.

        It is that of the residual, or of other `terms` on its tape.
        """
        seeds = {}
        first = 0
        for slot, shift in zip(self.variable_slots, shifts, strict=True):
            slopes = step_slopes(self.tape, self.spaces[slot], self.inputs[slot], shift)
            for component, gradient in zip(self.inputs[slot], slopes, strict=True):
                seeds[component.index] = {first + k: slope for k, slope in gradient.items()}
            first += self.spaces[slot].dim
        return [
            [row.get(k, 0.0) for k in range(first)] for row in gradients(terms or self.terms, seeds)
        ]


def _restored(
    kind: "FactorKind", signature: Signature, listing: str, constants: tuple[float, ...]
) -> Residual:
    return kind._tracer(signature).residual(listing, constants)


class Form(NamedTuple):
    """Everything that decides the code of a factor."""

    residual: Residual
    diagonal_noise: bool
    loss: "type[Loss] | None"
    constraint: Relation | None = None
    """How the residual must compare with zero, if the factor is no measurement."""

    @property
    def is_wide(self) -> bool:
        """Whether its records come from the Jacobian by a loop."""
        width = sum(self.residual.dims) + 1
        products = self.residual.size * width * (width + 1) // 2
        is_generated = self.residual.has_function and not self.residual.calls_python
        return products > _MOST_UNROLLED_PRODUCTS or not is_generated

    def _whiten(self, rows: Sequence[Sequence[Term]], scale: Term = 1.0) -> list[list[Term]]:
        residual = self.residual
        return whiten(residual.tape, len(residual.spaces), self.diagonal_noise, rows, scale)

    def _whitened(self) -> list[Term]:
        return [entry for (entry,) in self._whiten([[term] for term in self.residual.terms])]

    def _cost_and_weight(self) -> tuple[Term, Term]:
        whitened = self._whitened()
        port = len(self.residual.spaces) + 1
        return cost_and_weight(self.residual.tape, dot(whitened, whitened), port, self.loss)

    def outputs(self, output: Output, shifts: Sequence[bool]) -> list[list[Term]]:
        terms = self.residual.terms
        if output in ("residual", "whitened"):
            return [terms if output == "residual" else self._whitened()]
        cost, weight = self._cost_and_weight()
        if output in ("cost", "weight"):
            return [[cost if output == "cost" else weight]]
        jacobian = self.residual.jacobian(shifts)
        scale = expr.apply("sqrt", weight)
        rows = self._whiten(
            [[*row, term] for row, term in zip(jacobian, terms, strict=True)], scale
        )
        entries = [entry for row in rows for entry in row]
        if output == "hessian":
            entries = square_rows(rows)
            size = functools.reduce(expr.add, [dot(c, c) for c in zip(*rows, strict=True)])
        else:
            size = dot(entries, entries)
        # A derivative that is not finite spoils the cost, so that one sum reveals both faults.
        return [entries, [expr.where(expr.apply("lt", size, math.inf), cost, math.nan)]]

    def kernel(self, output: Output, shifts: tuple[bool, ...] = ()) -> Compiled:
        """The code for one output, compiled when first needed.

        "jacobian" is the whitened and weighted [J r] by rows and "hessian" its record; both need
        `shifts`, and write the cost as a second output.
        """
        return self.residual.derived(
            type(self.residual).compile, self.diagonal_noise, self.loss, output, shifts
        )
