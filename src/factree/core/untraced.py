"""Factors whose function is called on arrays at each evaluation, where others are traced once."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.callbacks import Job
from factree.autodiff.captured import Captured
from factree.autodiff.differences import Differences, Places, differences
from factree.autodiff.expr import Tape, Term
from factree.autodiff.launch import Compiled, InPython, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.loss import Loss
from factree.core.noise import Noise, root_matrices
from factree.core.residual import (
    Output,
    Residual,
    Signature,
    cost_and_weight,
    step_slopes,
    trace_step,
)
from factree.core.tracing import Trace, require_few_unknowns
from factree.errors import InvalidValueError, ShapeError, VariableTypeError
from factree.geometry.checks import as_array
from factree.geometry.manifold import LieGroup
from factree.geometry.spaces import Space
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.core.factor import FactorKind

_MOST_NUMBERS = 1 << 27  # a gigabyte, of arguments and results in one call for finite differences


@functools.cache
def _code(formula: Callable[..., list[Term]], ports: int, *settings: Any) -> tuple[Compiled, int]:
    terms = formula(Tape(), *settings)
    return compile_program(Program(ports, [terms])), len(terms)


def _run(formula: Callable[..., list[Term]], arrays: Sequence[Floats], *settings: Any) -> Floats:
    """A row of `formula(tape, *settings)` for each row of the arrays, which are its ports."""
    code, width = _code(formula, len(arrays), *settings)
    result = np.empty((len(arrays[0]), width))
    ports = [Port(np.ascontiguousarray(array)) for array in (*arrays, result)]
    Launch().add(code, ports, len(result)).run()
    return result


def _retracted(tape: Tape, space: Space) -> list[Term]:
    return trace_step(space, tape.inputs(0, space.size), tape.inputs(1, space.dim), False)


def _step_slopes(tape: Tape, space: Space, shift: bool) -> list[Term]:
    slopes = step_slopes(tape, space, tape.inputs(0, space.size), shift)
    return [gradient.get(k, 0.0) for gradient in slopes for k in range(space.dim)]


def _cost_and_weight(tape: Tape, loss: type[Loss] | None) -> list[Term]:
    return list(cost_and_weight(tape, tape.input(0, 0), 1, loss))


def _tangents(space: Space, values: Floats, *, shift: bool = False) -> Floats:
    """The derivatives of the stored numbers by a step, with shape (values, size, dim)."""
    return _run(_step_slopes, [values], space, shift).reshape(-1, space.size, space.dim)


def _sizes(space: Space, values: Floats) -> Floats:
    """Of the numbers that each direction moves, in its units. An angle's scale is at least one."""
    if space.manifold is None:
        return abs(values)
    tangents = abs(_tangents(space, values))
    with np.errstate(all="ignore"):
        sizes = np.einsum("nik,ni->nk", tangents, abs(values)) / (tangents**2).sum(axis=1)
    return np.where(sizes > 1, sizes, 1.0)


def _neutral(space: Space) -> Floats:
    group = space.manifold
    return group.identity().params if group and issubclass(group, LieGroup) else np.ones(space.size)


class Untraced:
    """The functions of a kind of factor. Only one thread at a time is inside them."""

    def __init__(self, function: Callable[..., Any], jacobian: Callable[..., Any] | None) -> None:
        if not (jacobian is None or callable(jacobian)):
            raise VariableTypeError(f"jacobian= must be a function, not {jacobian!r:.60}.")
        self.function = function
        self.jacobian = jacobian
        self._lock = threading.RLock()
        self._residuals = weakref.WeakValueDictionary[Any, "UntracedResidual"]()

    def call(
        self, function: Callable[..., Any], spaces: Sequence[Space], columns: Sequence[Floats]
    ) -> Any:
        """On copies, which it may change or keep."""
        pairs = zip(spaces, columns, strict=True)
        with self._lock:
            return function(*(space.from_rows(column.copy()) for space, column in pairs))

    def residuals(self, spaces: Sequence[Space], columns: Sequence[Floats]) -> Floats:
        name = self.function.__name__
        rows = as_array(self.call(self.function, spaces, columns), f"The result of {name}")
        count = len(columns[0])
        if rows.ndim not in (1, 2) or len(rows) != count or not rows.size:
            raise ShapeError(
                f"{name} was given arguments with {count:,} rows, so it must return shape "
                f"({count},) or ({count}, length), not {rows.shape}."
            )
        return rows.reshape(count, -1)

    def _length(self, signature: Signature, columns: Sequence[NDArray[Any]]) -> int:
        """From the first factor's data. Its variables have no values yet."""
        row = [
            _neutral(space) if is_variable or not column.size else column.flat[: space.size]
            for space, is_variable, column in zip(*signature[1:], columns, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                return self.residuals(signature.spaces, [part[np.newaxis] for part in row]).size
        except Exception as error:
            error.add_note(
                f"{self.function.__name__} was called with its variables at one, or the identity, "
                "to learn the length of its residual. To spare that call, give the noise a sigma "
                "for each component."
            )
            raise

    def residual(self, kind: "FactorKind", signature: Signature, size: int) -> "UntracedResidual":
        return self._residuals.get((signature, size)) or self._residuals.setdefault(
            (signature, size), UntracedResidual(kind, self, signature, size)
        )

    def trace(
        self, kind: "FactorKind", signature: Signature, columns: list[NDArray[Any]], noise: Noise
    ) -> Trace:
        """The noise tells the length of the residual, or else one call does."""
        require_few_unknowns(kind, signature)
        if (residual := self._residuals.get((signature, noise.size))) is None:
            residual = self.residual(
                kind, signature, noise.size or self._length(signature, columns)
            )
            self._residuals[signature, noise.size] = residual
        return Trace(residual, (), Captured([]))


def _restored(kind: Any, signature: Signature, size: int) -> Any:
    return kind.untraced.residual(kind, signature, size)


class UntracedResidual(Residual):
    """It has the ports of a traced one, and its kernels are Python."""

    calls_python = True

    def __init__(
        self, kind: "FactorKind", functions: Untraced, signature: Signature, size: int
    ) -> None:
        # Its terms are inputs that nothing defines, so whatever examines them learns nothing.
        unknown = Tape().inputs(-3, size)
        super().__init__(kind, signature, Program(0, [list(unknown)]).listing())
        self.functions = functions
        bounds = itertools.pairwise(itertools.accumulate(self.dims, initial=0))
        self.blocks = dict(zip(self.variable_slots, itertools.starmap(slice, bounds), strict=True))
        """The columns of the Jacobian, by the slot of their variable."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.kind, self.signature, self.size)

    def fresh(self) -> NoReturn:
        raise VariableTypeError(f"This needs a traced function, and {self.name} has traced=False.")

    def called_on(self, arguments: Sequence[Any]) -> NoReturn:
        self.fresh()

    def values(self, columns: Sequence[Floats]) -> Floats:
        rows = self.functions.residuals(self.spaces, columns)
        if rows.shape[1] != self.size:
            raise ShapeError(
                f"The residual of {self.name} has length {rows.shape[1]}, but its noise has "
                f"{self.size}. One sigma for each factor has shape (n, 1)."
            )
        return rows

    def given_jacobians(self, columns: Sequence[Floats]) -> Floats:
        """With shape (factors, residual, tangents). A block may leave out axes of length one."""
        assert self.functions.jacobian is not None
        result = self.functions.call(self.functions.jacobian, self.spaces, columns)
        given = [result] if isinstance(result, np.ndarray) and len(self.dims) == 1 else result
        if not isinstance(given, list | tuple) or len(given) != len(self.dims):
            names = ", ".join(self.names[slot] for slot in self.variable_slots)
            raise ShapeError(
                f"The jacobian of {self.name} must return one array for each variable: {names}."
            )
        blocks = []
        for slot, dim, block in zip(self.variable_slots, self.dims, given, strict=True):
            what = f"The Jacobian of {self.name} by `{self.names[slot]}`"
            array = as_array(block, what)
            shape = len(columns[0]), self.size, dim
            if array.squeeze().shape != tuple(length for length in shape if length != 1):
                raise ShapeError(f"{what} must have shape {shape}, not {array.shape}.")
            blocks.append(array.reshape(shape))
        return np.concatenate(blocks, axis=2)

    def _moved(
        self, columns: Sequence[Floats], rows: Places, directions: Places, steps: Floats
    ) -> Floats:
        arguments = [column[rows] for column in columns]
        for slot, block in self.blocks.items():
            space = self.spaces[slot]
            own = np.flatnonzero((block.start <= directions) & (directions < block.stop))
            delta = np.zeros((len(own), space.dim))
            delta[np.arange(len(own)), directions[own] - block.start] = steps[own]
            arguments[slot][own] = _run(_retracted, [arguments[slot][own], delta], space)
        return self.values(arguments)

    def differences(self, columns: Sequence[Floats], weights: Floats) -> Differences:
        numbers = (2 * sum(self.dims) + 1) * (sum(s.size for s in self.spaces) + self.size)
        chunk = max(_MOST_NUMBERS // numbers, 1)
        parts = []
        for first in range(0, len(weights), chunk):
            own = [column[first : first + chunk] for column in columns]
            sizes = np.hstack([_sizes(self.spaces[slot], own[slot]) for slot in self.blocks])
            moved = functools.partial(self._moved, own)
            parts.append(differences(moved, sizes, weights[first : first + chunk]))
        return Differences(*map(np.concatenate, zip(*parts, strict=True)))

    def weights(self, noise: Floats, is_diagonal: bool) -> Floats:
        """What whitening multiplies each component of the residual by."""
        if is_diagonal:
            return noise
        weights: Floats = np.linalg.norm(root_matrices(noise, self.size, is_diagonal=False), axis=1)
        return weights

    def _linearized(
        self, columns: Sequence[Floats], weights: Floats, shifts: Sequence[bool]
    ) -> Floats:
        """[J r] of each factor."""
        if self.functions.jacobian:
            values = self.values(columns)
            slopes = self.given_jacobians(columns)
        else:
            values, slopes, _ = self.differences(columns, weights)
        for slot, block in itertools.compress(self.blocks.items(), shifts):
            arguments = self.spaces[slot], columns[slot]
            to_tangent = np.linalg.pinv(np.nan_to_num(_tangents(*arguments)))
            slopes[..., block] = slopes[..., block] @ to_tangent @ _tangents(*arguments, shift=True)
        return np.concatenate([slopes, values[..., np.newaxis]], axis=2)

    def _evaluate(
        self,
        is_diagonal: bool,
        loss: type[Loss] | None,
        output: Output,
        shifts: tuple[bool, ...],
        *call: int,
    ) -> None:
        """As `Form.outputs` does. Nothing is written unless the functions return."""
        job = Job(*call)
        columns = [job.read(port, space.size) for port, space in enumerate(self.spaces)]
        ports = itertools.count(len(columns))
        noise = job.read(
            next(ports), self.size if is_diagonal else self.size * (self.size + 1) // 2
        )
        scale = job.read(next(ports), 1)
        weight = job.read(next(ports), 1)
        if output == "jacobian":
            rows = self._linearized(columns, self.weights(noise, is_diagonal), shifts)
        else:
            rows = self.values(columns)[..., np.newaxis]
        with np.errstate(all="ignore"):
            if output != "residual" and is_diagonal:
                rows = noise[..., np.newaxis] * rows
            elif output != "residual":
                rows = root_matrices(noise, self.size, is_diagonal=False) @ rows
            if output in ("residual", "whitened"):
                job.write(next(ports), rows[..., 0])
                return
            squares = (rows[..., -1] ** 2).sum(axis=1, keepdims=True)
            cost, weight = np.hsplit(_run(_cost_and_weight, [squares, scale, weight], loss), 2)
            if output == "jacobian":
                entries = np.sqrt(weight) * rows.reshape(len(rows), -1)
                job.write(next(ports), entries)
                cost[~np.isfinite((entries**2).sum(axis=1))] = np.nan
        job.write(next(ports), weight if output == "weight" else cost)

    def compile(
        self, diagonal_noise: bool, loss: Any, output: Output, shifts: tuple[bool, ...]
    ) -> Compiled:
        evaluate = functools.partial(self._evaluate, diagonal_noise, loss, output, shifts)
        return InPython(evaluate, cost_port=len(self.spaces) + 3 + (output == "jacobian"))


def refuse_finite_differences(residual: Residual) -> None:
    """For a factor on bounded variables."""
    untraced = residual.kind.untraced
    if untraced and not untraced.jacobian:
        raise InvalidValueError(
            f"Finite differences of {residual.name} would cross the bounds of its variables. "
            'Give it a jacobian=, or state the limits with constraint="<=".'
        )
