"""A Jacobian by rows, without its zeros, of which those of constraints mostly consist."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.linear.records import Records, RecordShapes, record_entry
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import kernel
from factree.runtime.spans import wide
from factree.symbolic.graph import indices


class SparseRows(NamedTuple):
    """The entries of row i lie from start[i] to start[i + 1]."""

    start: NDArray[np.int64]
    entries: Floats
    unknowns: Indices
    columns: Indices  # in the factor's own Jacobian

    @classmethod
    def empty(cls, row_count: int, capacity: int) -> "SparseRows":
        start = np.zeros(row_count + 1, np.int64)
        return cls(start, np.empty(capacity), indices(capacity), indices(capacity))


@kernel
def compress(jacobians: Records, rows: SparseRows, residuals: Floats) -> None:
    """Split records of the form [J r]. Fixed variables are left out."""
    shapes = jacobians.shapes
    row = count = 0
    for index in range(len(shapes.runs)):
        run = shapes.runs[index]
        at = run.first_record
        for factor in range(run.first_factor, run.first_factor + run.count):
            first_slot = jacobians.unknowns.start[factor]
            for _ in range(run.height):
                column = 0
                for slot in range(run.arity):
                    first = wide(jacobians.unknowns.items[first_slot + slot])
                    size = wide(shapes.slot_sizes[run.first_slot + slot])
                    for k in range(size if first != NONE else 0):
                        entry = jacobians.values[at + column + k]
                        if entry != 0:
                            rows.entries[count] = entry
                            rows.unknowns[count] = first + k
                            rows.columns[count] = column + k
                            count += 1
                    column += size
                residuals[row] = jacobians.values[at + column]
                at += column + 1
                row += 1
                rows.start[row] = count


@kernel
def multiply(rows: SparseRows, vector: Floats, product: Floats, squared: bool) -> None:
    """product = J vector. With `squared`, each entry of J is squared first."""
    for row in range(len(rows.start) - 1):
        total = 0.0
        for at in range(rows.start[row], rows.start[row + 1]):
            entry = rows.entries[at]
            total += (entry * entry if squared else entry) * vector[rows.unknowns[at]]
        product[row] = total


@kernel
def multiply_transposed(rows: SparseRows, vector: Floats, product: Floats, squared: bool) -> None:
    """product = J' vector, likewise."""
    for unknown in range(len(product)):
        product[unknown] = 0.0
    for row in range(len(rows.start) - 1):
        own = vector[row]
        for at in range(rows.start[row], rows.start[row + 1]):
            entry = rows.entries[at]
            product[rows.unknowns[at]] += (entry * entry if squared else entry) * own


@kernel
def add_squares(
    rows: SparseRows, shapes: RecordShapes, weights: Floats, records: Records, diagonal: Floats
) -> None:
    """Add J' diag(weights) J to the records, and write its diagonal. `shapes` are those of J."""
    for unknown in range(len(diagonal)):
        diagonal[unknown] = 0.0
    row = 0
    for index in range(len(shapes.runs)):
        run = records.shapes.runs[index]
        for factor in range(run.count):
            record = run.first_record + factor * run.record_size
            for _ in range(shapes.runs[index].height):
                first = rows.start[row]
                for at in range(first, rows.start[row + 1] if weights[row] else first):
                    weighted = weights[row] * rows.entries[at]
                    diagonal[rows.unknowns[at]] += weighted * rows.entries[at]
                    line = record + record_entry(wide(rows.columns[at]), 0)
                    for other in range(first, at + 1):
                        records.values[line + rows.columns[other]] += weighted * rows.entries[other]
                row += 1
