"""The programs of a solve on a GPU. Its linear algebra is traced too, for each shape of factor.

Those that take a `Shape` read a factor's whitened [J r] by rows from port 0, and add what they
find to the rows of its variables.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from factree.autodiff import expr
from factree.autodiff.expr import Tape, Term
from factree.autodiff.program import Program
from factree.core.dense_factor import coordinates_program
from factree.core.residual import Form, Output, dot, trace_step
from factree.geometry.spaces import Space

Columns = Sequence[Sequence[Term]]
Part = Literal["all", "kept", "point"]


class Shape(NamedTuple):
    height: int
    dims: tuple[int, ...]  # by slot; slots count the arguments that are variables
    point_slot: int | None

    def slots(self, part: Part) -> tuple[int, ...]:
        own = range(len(self.dims))
        return tuple(s for s in own if part in ("all", "point" if s == self.point_slot else "kept"))

    def columns(self, slot: int) -> slice:
        first = sum(self.dims[:slot])
        return slice(first, first + self.dims[slot])

    def read(self, tape: Tape) -> tuple[list[Columns], Sequence[Term]]:
        """The columns of J for each slot, and r."""
        width = sum(self.dims) + 1
        entries = tape.inputs(0, self.height * width)
        columns = (entries[column::width] for column in range(width))
        return [list(itertools.islice(columns, dim)) for dim in self.dims], next(columns)


def _scattering(input_count: int, outputs: list[list[Term]]) -> Program:
    return Program(input_count, outputs, frozenset(range(1, input_count + len(outputs))))


def _rows(tape: Tape, port: int, size: int) -> Columns:
    entries = tape.inputs(port, size * size)
    return [entries[row * size : (row + 1) * size] for row in range(size)]


def _diagonal_and_lower(left: Columns, right: Columns) -> list[list[Term]]:
    """Of left' right, which is symmetric."""
    lower = [dot(column, other) for row, column in enumerate(left) for other in right[:row]]
    return [list(map(dot, left, right)), lower]


def factor_program(form: Form, output: Output, shifts: tuple[bool, ...]) -> Program:
    """With the ports of `Form.kernel`."""
    residual = form.residual.fresh()
    outputs = form._replace(residual=residual).outputs(output, shifts)
    return Program(len(residual.spaces) + 3, outputs, frozenset(residual.variable_slots))


def indexed_coordinates_program(
    space: Space, shift: bool, frame: tuple[Space, bool] | None
) -> Program:
    """`coordinates_program`, with the value and the frame each found by an index."""
    return Program(3, coordinates_program(space, shift, frame).outputs, frozenset({0, 2}))


def step_program(space: Space, shift: bool) -> Program:
    """Ports: a value, its step, and 1 if it moves at all; the new value."""
    tape = Tape()
    value = tape.inputs(0, space.size)
    moves = tape.input(2, 0) > 0
    moved = trace_step(space, value, tape.inputs(1, space.dim), shift)
    return Program(3, [list(map(functools.partial(expr.where, moves), moved, value))])


def block_product_program(size: int) -> Program:
    """Ports: a square matrix and a vector; their product."""
    tape = Tape()
    vector = tape.inputs(1, size)
    return Program(2, [[dot(row, vector) for row in _rows(tape, 0, size)]])


def gradient_program(shape: Shape) -> Program:
    """Outputs: for each slot J' r and the diagonal of J' J; then the point's lower triangle."""
    blocks, residual = shape.read(Tape())
    outputs: list[list[Term]] = []
    for block in blocks:
        outputs += [[dot(column, residual) for column in block], list(map(dot, block, block))]
    if shape.point_slot is not None:
        outputs.append(_diagonal_and_lower(blocks[shape.point_slot], blocks[shape.point_slot])[1])
    return _scattering(1, outputs)


def product_program(shape: Shape, sources: tuple[int, ...], targets: tuple[int, ...]) -> Program:
    """Ports: x for each source slot; J' J x for each target slot."""
    tape = Tape()
    blocks, _ = shape.read(tape)
    x = [v for port, slot in enumerate(sources, 1) for v in tape.inputs(port, shape.dims[slot])]
    columns = [column for slot in sources for column in blocks[slot]]
    change = [dot(row, x) for row in zip(*columns, strict=True)]
    outputs = [[dot(column, change) for column in blocks[slot]] for slot in targets]
    return _scattering(1 + len(sources), outputs)


def reduced_blocks_program(shape: Shape) -> Program:
    """A factor's part of the diagonal blocks of S, given -V^-1 in port 1 if it has a point.

    Outputs: for each kept slot, the diagonal and the lower triangle of J' (I - P V^-1 P') J,
    where P is the point's Jacobian.
    """
    tape = Tape()
    blocks, _ = shape.read(tape)

    def projected(column: Sequence[Term]) -> Sequence[Term]:
        if shape.point_slot is None:
            return column
        point = blocks[shape.point_slot]
        coupling = [dot(own, column) for own in point]
        step = [dot(row, coupling) for row in _rows(tape, 1, len(point))]
        return list(map(expr.add, column, (dot(row, step) for row in zip(*point, strict=True))))

    outputs: list[list[Term]] = []
    for slot in shape.slots("kept"):
        outputs += _diagonal_and_lower(blocks[slot], list(map(projected, blocks[slot])))
    return _scattering(1 if shape.point_slot is None else 2, outputs)
