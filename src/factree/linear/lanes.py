"""Small dense least-squares problems of one size, with one problem in each SIMD lane.

Entry e of an array here is the LANES numbers from e * LANES on. A matrix is stored by rows, with
its right-hand side as the last column. No lane's result depends on what the others hold.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from factree.linear.small import assign, fill, inner
from factree.runtime.arrays import Floats
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, subroutine
from factree.runtime.simd import NOTHING, VECTOR, Code, Vector, intrinsic

_PASSES_PER_UNKNOWN = 4  # of the active-set method, which only rounding could make cycle


@intrinsic(VECTOR)
def _load(code: Code, array: Any, entry: Any) -> Vector:
    return code.load(array, code.builder.mul(entry, entry.type(LANES)))


@intrinsic(NOTHING)
def _store(code: Code, array: Any, entry: Any, vector: Vector) -> None:
    code.store(vector, array, code.builder.mul(entry, entry.type(LANES)))


@intrinsic(VECTOR)
def _all(code: Code, number: Any) -> Vector:
    return code.splat(number)


@intrinsic(VECTOR)
def _plus(_: Code, a: Vector, b: Vector) -> Vector:
    return a + b


@intrinsic(VECTOR)
def _minus(_: Code, a: Vector, b: Vector) -> Vector:
    return a - b


@intrinsic(VECTOR)
def _times(_: Code, a: Vector, b: Vector) -> Vector:
    return a * b


@intrinsic(VECTOR)
def _over(code: Code, a: Vector, b: Vector) -> Vector:
    return Vector(code.builder, code.builder.fdiv(a.value, b.value))


@intrinsic(VECTOR)
def _root(code: Code, square: Vector) -> Vector:
    return Vector(code.builder, code._call_intrinsic(f"llvm.sqrt.v{LANES}f64", square.value))


@intrinsic(VECTOR)
def _if_above(code: Code, size: Vector, floor: Any, chosen: Any, otherwise: Any) -> Vector:
    """Any but the first may be one number for all lanes."""
    floor, chosen, otherwise = (
        own if isinstance(own, Vector) else code.splat(own) for own in (floor, chosen, otherwise)
    )
    is_above = code.builder.fcmp_ordered(">", size.value, floor.value)
    return Vector(code.builder, code.builder.select(is_above, chosen.value, otherwise.value))


class Systems(NamedTuple):
    """The problems min |R x + z|² + sum(shifts x²), with x between `lower` and `upper`."""

    size: int
    triangle: Floats  # [R z]
    rows: Floats  # that wait to be folded into a triangle
    shifted: Floats  # the triangle of the free unknowns, with the shifts
    diagonal: Floats  # of R' R
    shifts: Floats
    floors: Floats  # the square of a pivot must be over this, or its unknown does not move
    lower: Floats
    upper: Floats
    is_free: Floats  # 0 for an unknown that a bound holds, or else 1
    step: Floats  # x
    correction: Floats
    image: Floats  # R x
    gradient: Floats
    decrease: Floats  # (|z|² - |R x + z|²) / 2
    is_open: Floats  # 1 for a lane whose x is still to be found, or else 0

    @classmethod
    def of(cls, size: int, most_rows: int) -> "Systems":
        heights = size, max(size, most_rows), size
        matrices = [np.zeros(height * (size + 1) * LANES) for height in heights]
        vectors = list(np.zeros((10, size * LANES)))
        return cls(size, *matrices, *vectors, *np.zeros((2, LANES)))


@inline
def _reflect(triangle: Floats, rows: Floats, size: int, height: int, k: int, floor: Any) -> None:
    """Householder's reflection, which moves column k of the rows into the triangle's pivot."""
    width = size + 1
    old = _load(triangle, k * width + k)
    square = _times(old, old)
    for row in range(height):
        entry = _load(rows, row * width + k)
        square = _plus(square, _times(entry, entry))
    new = _root(square)
    _store(triangle, k * width + k, _if_above(square, floor, new, 0.0))
    cosine = _if_above(square, floor, _over(old, new), 1.0)
    inverse = _if_above(square, floor, _over(_all(1.0), new), 0.0)
    share = _if_above(square, floor, _over(_all(1.0), _plus(old, new)), 0.0)
    for column in range(k + 1, width):
        overlap = _all(0.0)
        for at in range(0, height * width, width):
            overlap = _plus(overlap, _times(_load(rows, at + k), _load(rows, at + column)))
        before = _load(triangle, k * width + column)
        after = _plus(_times(cosine, before), _times(inverse, overlap))
        _store(triangle, k * width + column, after)
        multiple = _times(share, _plus(before, after))
        for at in range(0, height * width, width):
            rest = _minus(_load(rows, at + column), _times(multiple, _load(rows, at + k)))
            _store(rows, at + column, rest)


@subroutine
def fold(triangle: Floats, rows: Floats, size: int, height: int) -> None:
    """Update the QR factorisation with more rows. Rows of zeros change no bit."""
    for k in range(size):
        _reflect(triangle, rows, size, height, k, _all(0.0))


@inline
def find_diagonal(systems: Systems) -> None:
    for column in range(systems.size):
        square = _all(0.0)
        for row in range(column + 1):
            entry = _load(systems.triangle, row * (systems.size + 1) + column)
            square = _plus(square, _times(entry, entry))
        _store(systems.diagonal, column, square)


@subroutine
def _find_correction(systems: Systems) -> None:
    """What takes the free unknowns from the step to their optimum."""
    size = systems.size
    width = size + 1
    shifted = systems.shifted
    fill(shifted, 0.0)
    for k in range(size):
        is_free = _load(systems.is_free, k)
        for row in range(k + 1):
            at = row * width + k
            _store(systems.rows, at, _times(is_free, _load(systems.triangle, at)))
        side = k * width + size
        _store(systems.rows, side, _plus(_load(systems.triangle, side), _load(systems.image, k)))
        weight = _times(is_free, _root(_load(systems.shifts, k)))
        _store(shifted, k * width + k, weight)
        _store(shifted, side, _times(weight, _load(systems.step, k)))
    for k in range(size):
        _reflect(shifted, systems.rows, size, k + 1, k, _load(systems.floors, k))
    for k in range(size - 1, -1, -1):
        rest = _minus(_all(0.0), _load(shifted, k * width + size))
        for column in range(k + 1, size):
            known = _load(systems.correction, column)
            rest = _minus(rest, _times(_load(shifted, k * width + column), known))
        pivot = _load(shifted, k * width + k)
        _store(systems.correction, k, _if_above(pivot, 0.0, _over(rest, pivot), 0.0))


@subroutine
def _evaluate_model(systems: Systems) -> None:
    """The image, gradient and decrease of the step."""
    size = systems.size
    decrease = _all(0.0)
    for k in range(size):
        _store(systems.gradient, k, _times(_load(systems.shifts, k), _load(systems.step, k)))
    for row in range(size):
        first = row * (size + 1)
        image = _all(0.0)
        for k in range(row, size):
            image = _plus(image, _times(_load(systems.triangle, first + k), _load(systems.step, k)))
        _store(systems.image, row, image)
        side = _load(systems.triangle, first + size)
        decrease = _minus(decrease, _times(image, _plus(side, _times(_all(0.5), image))))
        for k in range(row, size):
            slope = _times(_load(systems.triangle, first + k), _plus(side, image))
            _store(systems.gradient, k, _plus(_load(systems.gradient, k), slope))
    _store(systems.decrease, 0, decrease)


@inline
def _room(systems: Systems, k: int, direction: Any) -> Any:
    """From the step to the bound in a direction."""
    bound = _if_above(direction, 0.0, _load(systems.upper, k), _load(systems.lower, k))
    return _minus(bound, _load(systems.step, k))


@inline
def _gain(systems: Systems, k: int) -> Any:
    """Positive if an unknown's gradient, beyond rounding, leads away from its bounds."""
    slope = _load(systems.gradient, k)
    room = _room(systems, k, _minus(_all(0.0), slope))
    rounding = _times(_load(systems.floors, k), _load(systems.decrease, 0))
    gain = _over(_minus(_times(slope, slope), rounding), _load(systems.diagonal, k))
    return _if_above(_times(room, room), 0.0, gain, 0.0)


@inline
def _reach(systems: Systems, k: int) -> Any:
    """The part of its correction that takes an unknown to a bound."""
    change = _load(systems.correction, k)
    part = _over(_room(systems, k, change), change)
    return _if_above(_times(change, change), 0.0, _if_above(part, 0.0, part, 0.0), math.inf)


@inline
def _advance(systems: Systems) -> Any:
    """Follow the correction as far as the bounds allow, and hold the unknowns that reach theirs.

    Returns 1 for the open lanes that have followed it to its end.
    """
    is_open = _load(systems.is_open, 0)
    fraction = _all(1.0)
    for k in range(systems.size):
        reach = _reach(systems, k)
        fraction = _if_above(fraction, reach, reach, fraction)
    for k in range(systems.size):
        change = _load(systems.correction, k)
        step = _load(systems.step, k)
        is_blocked = _if_above(_reach(systems, k), fraction, 0.0, is_open)
        bound = _if_above(change, 0.0, _load(systems.upper, k), _load(systems.lower, k))
        step = _if_above(is_open, 0.0, _plus(step, _times(fraction, change)), step)
        _store(systems.step, k, _if_above(is_blocked, 0.0, bound, step))
        _store(systems.is_free, k, _if_above(is_blocked, 0.0, 0.0, _load(systems.is_free, k)))
    return _if_above(_all(1.0), fraction, 0.0, is_open)


@inline
def _release(systems: Systems, has_arrived: Any) -> None:
    """Free the held unknown that gains most by leaving its bound. If none gains, close the lane."""
    most = _all(0.0)
    best = _all(-1.0)
    for k in range(systems.size):
        gain = _if_above(has_arrived, _load(systems.is_free, k), _gain(systems, k), 0.0)
        best = _if_above(gain, most, float(k), best)
        most = _if_above(gain, most, gain, most)
    for k in range(systems.size):
        distance = _minus(best, _all(float(k)))
        is_free = _if_above(_times(distance, distance), 0.0, _load(systems.is_free, k), 1.0)
        _store(systems.is_free, k, is_free)
    is_open = _minus(_load(systems.is_open, 0), has_arrived)
    _store(systems.is_open, 0, _if_above(most, 0.0, 1.0, is_open))


@subroutine
def solve(systems: Systems, is_bounded: bool) -> None:
    """Find the step and decrease of the open lanes, and close them.

    Bounds, which must allow a step of zero, are met by Stark and Parker's active-set method (1995).
    """
    fill(systems.step, 0.0)
    fill(systems.image, 0.0)
    fill(systems.is_free, 1.0)
    if not is_bounded:
        _find_correction(systems)
        assign(systems.step, systems.correction)
        _evaluate_model(systems)
        fill(systems.is_open, 0.0)
        return
    _evaluate_model(systems)
    for k in range(systems.size):  # hold what the gradient pushes across its bound
        room = _room(systems, k, _minus(_all(0.0), _load(systems.gradient, k)))
        _store(systems.is_free, k, _if_above(_times(room, room), 0.0, 1.0, 0.0))
    for _ in range(_PASSES_PER_UNKNOWN * (systems.size + 1)):
        _find_correction(systems)
        has_arrived = _advance(systems)
        _evaluate_model(systems)
        _release(systems, has_arrived)
        if inner(systems.is_open, systems.is_open) == 0:
            return
