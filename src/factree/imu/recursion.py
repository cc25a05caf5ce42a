"""The arithmetic of preintegration, traced into three programs: begin, step and finish.

An interval is integrated from its end to its start, in the body's axes at the end. An attitude
error at some instant rotates all the later increments of position and velocity, and going backward
those are just the running sums. So the covariance and the Jacobians by the bias are plain
integrals, and no matrix is propagated.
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
# A reading is the accelerometer, the gyroscope, the bias, then the length of the step.
BIAS_START = 6
STEP_LENGTH = 12
READING_SIZE = 13


class _Sums(NamedTuple):
    """Sums from the current instant to the end. R takes the sensor's axes to the body's there."""

    elapsed: Any
    attitude: Any  # R, as a quaternion
    position: Any  # P
    velocity: Any  # V
    # Integrals over time of:
    rotation: Any  # R
    timed_rotation: Any  # R times the time to the end
    position_cross: Any  # [P]x R
    velocity_cross: Any  # [V]x R
    first_moment: Any  # (P, V)
    second_moment: Any  # the lower triangle of (P, V) (P, V)'


_SHAPES = _Sums(
    elapsed=(),
    attitude=(4,),
    position=(3,),
    velocity=(3,),
    rotation=(3, 3),
    timed_rotation=(3, 3),
    position_cross=(3, 3),
    velocity_cross=(3, 3),
    first_moment=(6,),
    second_moment=(21,),
)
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
        self.bias = reading[BIAS_START:STEP_LENGTH]
        self.step = reading[STEP_LENGTH]
        self.force = reading[:3] - self.bias[:3]
        self.rate = reading[3:6] - self.bias[3:]

    def arm_velocity(self) -> Any:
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
    """The first sums, from the reading at the end. The lever arm enters them all from here."""
    return _Sums(*map(np.zeros, _SHAPES))._replace(
        attitude=given.mounting.rotation.params,
        position=-given.mounting.translation,
        velocity=-given.arm_velocity(),
    )


def _step(given: _Inputs) -> _Sums:
    """The midpoint rule, from the mean reading of a step."""
    sums = given.sums()
    step = given.step
    half_turn = SO3.exp(given.rate * (-step / 2))
    middle = SO3.of(sums.attitude) @ half_turn
    rotation = middle.to_matrix() * step
    time_left = sums.elapsed + step / 2
    increment = rotation @ given.force
    position = sums.position + increment * ((sums.elapsed + step / 4) / 2)
    velocity = sums.velocity + increment * 0.5
    state = np.concatenate([position, velocity])
    return _Sums(
        elapsed=sums.elapsed + step,
        attitude=(middle @ half_turn).params,
        position=sums.position + increment * time_left,
        velocity=sums.velocity + increment,
        rotation=sums.rotation + rotation,
        timed_rotation=sums.timed_rotation + rotation * time_left,
        position_cross=sums.position_cross + _skew(position) @ rotation,
        velocity_cross=sums.velocity_cross + _skew(velocity) @ rotation,
        first_moment=sums.first_moment + state * step,
        second_moment=sums.second_moment + (state * step)[_LOWER[0]] * state[_LOWER[1]],
    )


def _covariance(given: _Inputs, sums: _Sums, turn: Any) -> Any:
    """Noise is white in continuous time, so that even a part of one step has full rank."""
    duration = sums.elapsed
    identity = np.eye(3)
    second_moment = np.empty((6, 6), object)
    second_moment[_LOWER] = second_moment.T[_LOWER] = sums.second_moment
    gyroscope = given.gyroscope_density**2
    accelerometer = given.accelerometer_density**2

    def block(moment: Any, direct: Any) -> Any:  # [a]x [b]x' is (a . b) I - b a'
        diagonal = gyroscope * moment.trace() + accelerometer * direct
        return identity * diagonal - turn @ (moment.T * gyroscope) @ turn.T

    position = block(second_moment[:3, :3], duration**3 / 3)
    mixed = block(second_moment[:3, 3:], duration**2 / 2)
    velocity = block(second_moment[3:, 3:], duration)
    position_rotation = turn @ _skew(sums.first_moment[:3] * -gyroscope)
    velocity_rotation = turn @ _skew(sums.first_moment[3:] * -gyroscope)
    return np.block(
        [
            [position, position_rotation, mixed],
            [position_rotation.T, identity * (gyroscope * duration), velocity_rotation.T],
            [mixed.T, velocity_rotation, velocity],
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
    arm_velocity = given.arm_velocity()
    rotation = (mounting.rotation @ SO3.of(sums.attitude).inverse()).normalized()
    turn = rotation.to_matrix()
    duration = sums.elapsed
    arm_jacobian = _skew(mounting.translation) @ mounting.rotation.to_matrix()
    return [
        turn @ sums.position + mounting.translation + arm_velocity * duration,
        rotation.params,
        turn @ sums.velocity + arm_velocity,
        duration,
        given.bias,
        np.hstack(
            [-turn @ sums.timed_rotation, turn @ sums.position_cross + arm_jacobian * duration]
        ),
        -sums.rotation,
        np.hstack(
            [-turn @ sums.rotation, turn @ (sums.velocity_cross - arm_jacobian) + arm_jacobian]
        ),
        _information_root(_covariance(given, sums, turn).tolist()),
    ]


@functools.cache
def addresses() -> list[int]:
    """Of the three programs. Each reads the sensor, a reading and the sums, and writes port 3."""
    outputs = (flatten(part(_Inputs()), "preintegration") for part in (_begin, _step, _finish))
    return [compile_program(Program(3, [terms], sequential=True)).address for terms in outputs]
