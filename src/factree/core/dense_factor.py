"""The one factor that is not traced: a matrix times the coordinates of any number of variables.

It carries given linear factors and the priors that marginalisation leaves, so a new shape compiles
nothing. Its code is called as generated kernels are. A variable's *coordinates* are its step from
an origin; in a relative factor they are those of the variable as seen from the first one.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.autodiff.derivatives import gradients
from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.columns import Columns
from factree.core.factor import FactorKind, Factors, flatten_columns
from factree.core.noise import Noise, root_matrices
from factree.core.residual import Form, Output, Residual, Signature, flatten, step_slopes
from factree.core.variables import Keys, require_keys
from factree.errors import LimitError, NoiseError, ShapeError, VariableTypeError
from factree.geometry import checks
from factree.geometry.manifold import Manifold
from factree.geometry.spaces import Space
from factree.runtime.arrays import Floats
from factree.runtime.kernel import addressable, inline, subroutine
from factree.runtime.memory import doubles_at, indices_at, stack_words, words_at
from factree.runtime.native import call_rows

if TYPE_CHECKING:
    from factree.core.problem import Family

MOST_DENSE_UNKNOWNS = 20_000

# A factor's shape, as its code reads it: these four numbers, then four for each variable.
_ARITY, _HEIGHT, _WIDTH, _SCRATCH = range(4)
_DIM, _ORIGIN, _CODE, _FRAME_DIM = range(4)
_COST, _WEIGHT, _RESIDUAL, _JACOBIAN = range(4)


def coordinates_program(space: Space, shift: bool, frame: tuple[Space, bool] | None) -> Program:
    """Ports: a value, its origin, a frame; the rows [by the value, by the frame, coordinate]."""
    tape = Tape()
    moving = [(space, shift, tape.inputs(0, space.size))]
    value = space.wrap(moving[0][2])
    origin = space.wrap(tape.inputs(1, space.size))
    if frame is not None:
        moving.append((*frame, tape.inputs(2, frame[0].size)))
        value = frame[0].wrap(moving[1][2]).inverse() @ value
    terms = flatten(
        origin.local(value) if isinstance(origin, Manifold) else value - origin, "local"
    )
    seeds = {}
    width = 0
    for own, shifts, inputs in moving:
        for node, slopes in zip(inputs, step_slopes(tape, own, inputs, shifts), strict=True):
            seeds[node.index] = {width + k: slope for k, slope in slopes.items()}
        width += own.dim
    rows = zip(gradients(terms, seeds), terms, strict=True)
    entries = [e for row, term in rows for e in (*(row.get(k, 0.0) for k in range(width)), term)]
    return Program(3, [entries], sequential=True)


@functools.cache
def coordinates_kernel(space: Space, shift: bool, frame: tuple[Space, bool] | None) -> Compiled:
    return compile_program(coordinates_program(space, shift, frame))


def coordinate_slopes(
    family: "Family", values: Floats, frame: "tuple[Family, Floats] | None"
) -> tuple[Floats, Floats]:
    """Variables as seen from their frames, and how their coordinates from there change.

    The slopes are by the variable's step, then by the frame's.
    """
    space = family.space
    origins = values
    width = family.space.dim
    if frame is not None:
        seen = frame[0].space.from_rows(frame[1]).inverse() @ space.from_rows(values)
        origins = getattr(seen, "params", seen)
        width = width + frame[0].space.dim
    rows = np.empty((len(values), space.dim * (width + 1)))
    code = coordinates_kernel(
        space, family.in_world_axes, frame and (frame[0].space, frame[0].in_world_axes)
    )
    arrays = values, origins, values if frame is None else frame[1], rows
    Launch().add(code, [Port(np.ascontiguousarray(array)) for array in arrays], len(values)).run()
    return origins, rows.reshape(len(values), space.dim, width + 1)[..., :-1]


@inline
def _address(table: NDArray[np.int64], port: int, row: int) -> int:
    if table[3 + 3 * port]:
        row = indices_at(table[3 + 3 * port], row + 1)[row]
    address: int = table[1 + 3 * port] + 8 * row * table[2 + 3 * port]
    return address


@inline
def _chain_slot(
    matrix: Floats, shape: NDArray[np.int64], slot: int, first: int, slopes: Floats, out: Floats
) -> None:
    """Add to each row of the Jacobian what comes through one variable's coordinates."""
    dim = shape[4 + 4 * slot + _DIM]
    frame_dim = shape[4 + 4 * slot + _FRAME_DIM]
    for line in range(0, shape[_HEIGHT] * shape[_WIDTH], shape[_WIDTH]):
        for k in range(dim):
            weight = matrix[line + first + k]
            at = k * (dim + frame_dim + 1)
            if not shape[4 + 4 * slot + _CODE]:
                out[line + first + k] += weight
            elif weight != 0:
                for j in range(dim):
                    out[line + first + j] += weight * slopes[at + j]
                for j in range(frame_dim):
                    out[line + j] += weight * slopes[at + dim + j]


@subroutine
def _evaluate(address: int, begin: int, end: int, mode: int) -> None:
    """Ports: the shape, the variables, the origins, [A r], the weight; then the outputs."""
    head = words_at(words_at(address, 2)[1], 4)
    arity = head[_ARITY]
    height = head[_HEIGHT]
    width = head[_WIDTH]
    table = words_at(address, 3 * arity + 19)
    shape = words_at(words_at(address, 2)[1], 4 + 4 * arity)
    scratch = stack_words(13 + width + shape[_SCRATCH])
    ports = words_at(scratch, 13)
    steps = doubles_at(scratch + 8 * 13, width)
    slopes = doubles_at(scratch + 8 * (13 + width), shape[_SCRATCH])
    for word in range(13):
        ports[word] = 0
    for position in range(begin, end):
        row = indices_at(table[0], end)[position] if table[0] else position
        matrix = doubles_at(_address(table, arity + 2, row), height * width)
        weight = doubles_at(_address(table, arity + 3, row), 1)[0]
        out = doubles_at(_address(table, arity + 4, row), height * width)
        if mode == _WEIGHT:  # it has no loss
            out[0] = weight
            continue
        for at in range(height * width if mode == _JACOBIAN else 0):
            out[at] = 0.0
        first = 0
        steps[width - 1] = 1.0
        for slot in range(arity):
            dim = shape[4 + 4 * slot + _DIM]
            code = shape[4 + 4 * slot + _CODE]
            ports[1] = _address(table, 1 + slot, row)
            ports[4] = _address(table, arity + 1, row) + 8 * shape[4 + 4 * slot + _ORIGIN]
            ports[7] = _address(table, 1, row)
            ports[10] = scratch + 8 * (13 + width)
            if code:
                call_rows(code, scratch, 0, 1)
            for k in range(dim):
                if code:
                    steps[first + k] = slopes[
                        (k + 1) * (dim + shape[4 + 4 * slot + _FRAME_DIM] + 1) - 1
                    ]
                else:
                    steps[first + k] = doubles_at(ports[1], dim)[k] - doubles_at(ports[4], dim)[k]
            if mode == _JACOBIAN:
                _chain_slot(matrix, shape, slot, first, slopes, out)
            first += dim
        square = 0.0
        for line in range(height):
            residual = 0.0
            for k in range(width):
                residual += matrix[line * width + k] * steps[k]
            square += residual * residual
            if mode != _COST:
                out[line if mode == _RESIDUAL else (line + 1) * width - 1] = residual
        if mode == _JACOBIAN:
            for at in range(height * width):
                out[at] *= np.sqrt(weight)
            out = doubles_at(_address(table, arity + 5, row), 1)
        if mode != _RESIDUAL:
            out[0] = weight * square / 2


@addressable
def _costs(table: int, begin: int, end: int) -> None:
    _evaluate(table, begin, end, _COST)


@addressable
def _weights(table: int, begin: int, end: int) -> None:
    _evaluate(table, begin, end, _WEIGHT)


@addressable
def _residuals(table: int, begin: int, end: int) -> None:
    _evaluate(table, begin, end, _RESIDUAL)


@addressable
def _jacobians(table: int, begin: int, end: int) -> None:
    _evaluate(table, begin, end, _JACOBIAN)


class DenseResidual(Residual):
    """Its arguments are the variables, their origins side by side, and the whitened [A r]."""

    has_function = False

    def __init__(self, spaces: tuple[Space, ...], height: int, is_relative: bool) -> None:
        self.kind = _KIND
        self.name = "linear"
        self.size = height
        self.is_relative = is_relative
        self.variable_slots = list(range(len(spaces)))
        self.dims = tuple(s.dim for s in spaces)
        sizes = sum(space.size for space in spaces), height * (sum(self.dims) + 1)
        self.spaces = (*spaces, *(Space("numbers", size, size) for size in sizes))
        self.names = [f"variable {slot}" for slot in self.variable_slots]
        self.signature = Signature(tuple(self.names), self.spaces, (True,) * len(spaces))
        self._derived = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return dense_residual, (self.spaces[:-2], self.size, self.is_relative)

    def compile(
        self, diagonal_noise: bool, loss: Any, output: Output, shifts: tuple[bool, ...]
    ) -> Compiled:
        code = {
            "cost": _costs,
            "weight": _weights,
            "residual": _residuals,
            "whitened": _residuals,
            "jacobian": _jacobians,
        }[output]
        return Compiled(code(), 0)

    def input_ports(self, ports: list[Port], shifts: tuple[bool, ...]) -> list[Port]:
        return [Port(self.derived(DenseResidual._shape_table, shifts)), *ports[:-3], ports[-1]]

    def _shape_table(self, shifts: tuple[bool, ...]) -> Floats:
        """The first port of its code: integers, in the guise of one row of doubles."""
        slots = list[int]()
        origin = 0
        scratch = 0
        for slot, (space, shift) in enumerate(zip(self.spaces, shifts, strict=False)):
            frame = (self.spaces[0], shifts[0]) if self.is_relative and slot else None
            code = coordinates_kernel(space, shift, frame).address if frame or space.manifold else 0
            frame_dim = frame[0].dim if frame else 0
            slots += space.dim, origin, code, frame_dim
            origin += space.size
            scratch = max(scratch, space.dim * (space.dim + frame_dim + 1) if code else 0)
        head = len(self.dims), self.size, sum(self.dims) + 1, scratch
        return np.array([[*head, *slots]], np.int64).view(np.float64)


@functools.cache
def dense_residual(spaces: tuple[Space, ...], height: int, is_relative: bool) -> DenseResidual:
    return DenseResidual(spaces, height, is_relative)


def dense_factors(
    keys: Sequence[Keys], origins: Floats, matrices: Floats, *, is_relative: bool = False
) -> Factors:
    """Factors with the residuals [A r] [coordinates; 1]. The arguments are not checked."""
    families = tuple(key.family for key in keys)
    spaces = tuple(family.space for family in families)
    height = matrices.shape[-2]
    columns: list[NDArray[Any]] = [key.ids[..., np.newaxis] for key in keys]
    columns += origins, matrices.reshape(*matrices.shape[:-2], -1), np.ones(1), np.ones(1)
    labels = [*keys, "the origins", "the coefficients", "", ""]
    form = Form(dense_residual(spaces, height, is_relative), True, None)
    shape, columns = flatten_columns(columns, labels)
    arguments = (*families, None, None)  # the origins and the coefficients are data
    return Factors(form, arguments, shape, Columns.from_stored(columns, len(arguments)))


def linear_factor(
    blocks: Mapping[Keys, ArrayLike] | Sequence[tuple[Keys, ArrayLike]],
    target: ArrayLike,
    *,
    noise: Noise | None = None,
) -> Factors:
    """Factors with the residual sum(A @ x) - target, for scalar and vector variables x.

    `target` has shape (..., m), and each variable's A has shape (..., m, size). Where m and the
    size are 1, a number will do.
    """
    pairs = list(blocks.items() if isinstance(blocks, Mapping) else blocks)
    if not pairs:
        raise VariableTypeError("linear_factor was given no variable.")
    if not isinstance(noise, Noise):
        raise NoiseError("linear_factor needs noise=, for example ft.Noise.sigma(1.0).")
    targets = np.atleast_1d(checks.as_array(target, "The target of linear_factor"))
    height = targets.shape[-1]
    parts = []
    for keys, block in pairs:
        space = require_keys(keys).family.space
        what = f"The block of {keys}"
        if space.manifold is not None:
            raise VariableTypeError(
                f"linear_factor takes scalars and vectors, and {keys} is {space}."
            )
        parts.append(
            checks.shaped(np.atleast_2d(checks.as_array(block, what)), (height, space.dim), what)
        )
    width = sum(part.shape[-1] for part in parts)
    if width > MOST_DENSE_UNKNOWNS:
        raise LimitError(
            f"A linear factor has at most {MOST_DENSE_UNKNOWNS:,} unknowns, not {width:,}."
        )
    if noise.size not in (None, height):
        raise ShapeError(
            f"The target of linear_factor has length {height}, but its noise has {noise.size}."
        )
    parts.append(-targets[..., np.newaxis])
    roots = root_matrices(
        noise.root.reshape(-1, noise.root.shape[-1]), height, is_diagonal=noise.is_diagonal
    )
    roots = roots.reshape(*noise.root.shape[:-1], height, height)
    try:
        batch = np.broadcast_shapes(*(part.shape[:-2] for part in (*parts, roots)))
    except ValueError:
        raise ShapeError(
            "The blocks, target and noise of linear_factor have different batch shapes."
        ) from None
    matrices = np.concatenate([np.broadcast_to(p, batch + p.shape[-2:]) for p in parts], axis=-1)
    checks.require(
        np.isfinite(matrices).all(axis=(-2, -1)), "The linear factor", "holds NaN or infinity"
    )
    return dense_factors([keys for keys, _ in pairs], np.zeros(width), roots @ matrices)


_KIND = FactorKind(linear_factor, [], None, {})
