"""The arithmetic of preintegration, traced into three programs: begin, step and finish.

An interval is integrated from its end to its start, in the body's axes at the end. A small turn at
some instant turns all that is gained after it, and going backward that is just the running sum. So
the covariance and the derivatives by the bias are plain integrals, and no matrix is propagated.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from factree.autodiff import expr
from factree.autodiff.expr import Tape, Term
from factree.autodiff.launch import compile_program
from factree.autodiff.program import Program
from factree.autodiff.scalars import stack
from factree.core.residual import dot, flatten
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3

SENSOR_SIZE = 9  # the mounting, then the accelerometer's and the gyroscope's noise density
READING_SIZE = 13  # the accelerometer, the gyroscope, the bias, then the length of the step


class _Sums(NamedTuple):
    """From the instant reached to the end. R takes the sensor's axes to those of the sums."""

    elapsed: Any
    attitude: Any  # R, as a quaternion
    shift: Any  # P
    gain: Any  # V
    # Integrals over time of:
    rotation: Any  # R
    timed_rotation: Any  # R times the time to the end
    shift_turn: Any  # [P]x R
    gain_turn: Any  # [V]x R
    lever: Any  # (P, V)
    spread: Any  # the lower triangle of (P, V) (P, V)'


_SHAPES = _Sums((), (4,), (3,), (3,), (3, 3), (3, 3), (3, 3), (3, 3), (6,), (21,))
_ENDS = np.cumsum([np.prod(shape, dtype=int) for shape in _SHAPES])
SUMS_SIZE = int(_ENDS[-1])
_LOWER = np.tril_indices(6)


class _Inputs:
    """Ports 0 and 1 of each program: the sensor and a reading."""

    def __init__(self) -> None:
        self.tape = tape = Tape()
        *mounting, self.accelerometer_density, self.gyroscope_density = tape.inputs(0, SENSOR_SIZE)
        self.mounting = SE3.of(mounting)
        reading = stack(tape.inputs(1, READING_SIZE))
        self.bias = reading[6:12]
        self.step = reading[12]
        self.force = reading[:3] - self.bias[:3]
        self.rate = reading[3:6] - self.bias[3:]

    def swing(self) -> Any:
        """The sensor's velocity relative to the body's origin, in the body's axes."""
        return np.cross(self.mounting.rotation @ self.rate, self.mounting.translation)

    def sums(self) -> _Sums:
        """Port 2."""
        parts = np.split(stack(self.tape.inputs(2, SUMS_SIZE)), _ENDS[:-1])
        return _Sums(*(p.reshape(s) if s else p[0] for p, s in zip(parts, _SHAPES, strict=True)))


def _skew(vector: Any) -> Any:
    x, y, z = vector
    return np.array([[0.0, -z, y], [z, 0.0, -x], [-y, x, 0.0]], object)


def _begin(given: _Inputs) -> _Sums:
    """From the reading at the end. The lever arm enters here, and so into every derivative."""
    return _Sums(*map(np.zeros, _SHAPES))._replace(
        attitude=given.mounting.rotation.params,
        shift=-given.mounting.translation,
        gain=-given.swing(),
    )


def _step(given: _Inputs) -> _Sums:
    """The midpoint rule, from the mean reading of a step."""
    sums = given.sums()
    step = given.step
    half_turn = SO3.exp(given.rate * (-step / 2))
    middle = SO3.of(sums.attitude) @ half_turn
    rotation = middle.to_matrix() * step
    time_left = sums.elapsed + step / 2
    gained = rotation @ given.force
    shift = sums.shift + gained * ((sums.elapsed + step / 4) / 2)
    gain = sums.gain + gained * 0.5
    lever = np.concatenate([shift, gain])
    return _Sums(
        sums.elapsed + step,
        (middle @ half_turn).params,
        sums.shift + gained * time_left,
        sums.gain + gained,
        sums.rotation + rotation,
        sums.timed_rotation + rotation * time_left,
        sums.shift_turn + _skew(shift) @ rotation,
        sums.gain_turn + _skew(gain) @ rotation,
        sums.lever + lever * step,
        sums.spread + (lever * step)[_LOWER[0]] * lever[_LOWER[1]],
    )


def _covariance(given: _Inputs, sums: _Sums, turn: Any) -> Any:
    """Of white noise in continuous time, so that even part of one step has full rank."""
    duration = sums.elapsed
    identity = np.eye(3)
    spread = np.empty((6, 6), object)
    spread[_LOWER] = spread.T[_LOWER] = sums.spread
    gyroscope = given.gyroscope_density**2
    accelerometer = given.accelerometer_density**2

    def block(moment: Any, direct: Any) -> Any:  # [a]x [b]x' is (a . b) I - b a'
        diagonal = gyroscope * moment.trace() + accelerometer * direct
        return identity * diagonal - turn @ (moment.T * gyroscope) @ turn.T

    position = block(spread[:3, :3], duration**3 / 3)
    mixed = block(spread[:3, 3:], duration**2 / 2)
    velocity = block(spread[3:, 3:], duration)
    shifted, gained = (turn @ _skew(sums.lever[k : k + 3] * -gyroscope) for k in (0, 3))
    return np.block(
        [
            [position, shifted, mixed],
            [shifted.T, identity * (gyroscope * duration), gained.T],
            [mixed.T, gained, velocity],
        ]
    )


def _information_root(covariance: Sequence[Sequence[Term]]) -> list[Term]:
    """The upper triangle, by rows, of the inverse of U, where U U' is the covariance."""
    size = len(covariance)
    upper: list[list[Term]] = [[0.0] * size for _ in range(size)]
    root: list[list[Term]] = [[0.0] * size for _ in range(size)]
    for k in reversed(range(size)):
        left = [expr.sub(covariance[i][k], dot(upper[i], upper[k])) for i in range(k + 1)]
        root[k][k] = scale = expr.div(1.0, expr.apply("sqrt", left[k]))
        for i in range(k):
            upper[i][k] = expr.mul(left[i], scale)
        for j in range(k + 1, size):
            root[k][j] = expr.mul(-scale, dot(upper[k], [row[j] for row in root]))
    return [entry for k, row in enumerate(root) for entry in row[k:]]


def _finish(given: _Inputs) -> list[Any]:
    """From the reading at the start: a motion of `factors/inertial.py`, then its noise."""
    sums = given.sums()
    mounting = given.mounting
    swing = given.swing()
    rotation = (mounting.rotation @ SO3.of(sums.attitude).inverse()).normalized()
    turn = rotation.to_matrix()
    duration = sums.elapsed
    swing_slopes = _skew(mounting.translation) @ mounting.rotation.to_matrix()
    return [
        turn @ sums.shift + mounting.translation + swing * duration,
        rotation.params,
        turn @ sums.gain + swing,
        duration,
        given.bias,
        np.hstack([-turn @ sums.timed_rotation, turn @ sums.shift_turn + swing_slopes * duration]),
        -sums.rotation,
        np.hstack([-turn @ sums.rotation, turn @ (sums.gain_turn - swing_slopes) + swing_slopes]),
        _information_root(_covariance(given, sums, turn).tolist()),
    ]


@functools.cache
def addresses() -> list[int]:
    """Of the three programs. Each reads the sensor, a reading and the sums, and writes port 3."""
    outputs = (flatten(part(_Inputs()), "preintegration") for part in (_begin, _step, _finish))
    return [compile_program(Program(3, [terms], sequential=True)).address for terms in outputs]
