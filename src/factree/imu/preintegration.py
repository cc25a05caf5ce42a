"""The motion that an IMU measured between keyframes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from factree.autodiff.scalars import unstack
from factree.core.factor import Factors
from factree.core.loss import Loss
from factree.core.noise import Noise, root_matrices
from factree.errors import InvalidValueError, ShapeError, VariableTypeError
from factree.factors import inertial as layout
from factree.factors.inertial import MOTION_SIZE, inertial, predict
from factree.factors.motion import between
from factree.geometry import checks
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.imu.imu import Imu

_NO_CHANGE = np.zeros(6)


def require_finite(rows: Floats) -> None:
    if not np.isfinite(rows).all():
        raise InvalidValueError(
            f"The motion or noise of interval {np.isfinite(rows).all(axis=1).argmin()} is not "
            "finite. Check the units of the readings and of the noise densities."
        )


class Preintegration:
    """The body's motion relative to free fall over one interval, or over each of an array of them.

    It is in the body's axes at the interval's start, and for the bias that was assumed. The rows of
    `covariance` and `bias_jacobian` are position, rotation (on the right) and velocity.
    """

    __slots__ = ("_rows", "imu")

    def __init__(self, imu: "Imu", rows: Floats) -> None:
        self.imu = imu
        self._rows = rows

    @property
    def shape(self) -> tuple[int, ...]:
        return self._rows.shape[:-1]

    def __len__(self) -> int:
        if not self.shape:
            raise VariableTypeError("A single interval has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Preintegration":
        len(self)
        places = index if isinstance(index, tuple) else (index,)
        return Preintegration(self.imu, self._rows[(*places, slice(None))])

    def __repr__(self) -> str:
        count = f"{len(self):,} intervals, " if self.shape else ""
        return f"<Preintegration of {count}{np.sum(self.duration):.6g} s>"

    def _part(self, place: slice | int) -> Floats:
        return self._rows[..., place].copy()

    @property
    def duration(self) -> Any:
        """In seconds."""
        return self._part(layout.DURATION)[()]

    @property
    def position(self) -> Floats:
        return self._part(layout.POSITION)

    @property
    def rotation(self) -> SO3:
        return SO3.of(unstack(self._part(layout.ROTATION)))

    @property
    def velocity(self) -> Floats:
        return self._part(layout.VELOCITY)

    @property
    def bias(self) -> Floats:
        return self._part(layout.BIAS)

    @property
    def bias_jacobian(self) -> Floats:
        """Shape (..., 9, 6)."""
        slopes = np.zeros((*self.shape, 9, 6))
        for block, place in (
            (slopes[..., :3, :], layout.POSITION_JACOBIAN),
            (slopes[..., 3:6, 3:], layout.ROTATION_JACOBIAN),
            (slopes[..., 6:, :], layout.VELOCITY_JACOBIAN),
        ):
            block[...] = self._part(place).reshape(block.shape)
        return slopes

    @property
    def covariance(self) -> Floats:
        """Shape (..., 9, 9), of the white noise."""
        triangles = self._rows[..., MOTION_SIZE:].reshape(-1, 45)
        spread = np.linalg.inv(root_matrices(triangles, 9, is_diagonal=False))
        covariance: Floats = (spread @ spread.swapaxes(-1, -2)).reshape(*self.shape, 9, 9)
        return covariance

    def predict(self, pose: SE3, velocity: Any, bias: Any = None) -> tuple[SE3, Floats]:
        """The pose and velocity at the end, from those at the start.

        A `bias` other than the one that was assumed is allowed for to first order.
        """
        if not isinstance(pose, SE3):
            raise VariableTypeError(f"The pose must be an SE3 value, not {type(pose).__name__}.")
        velocity = checks.shaped(velocity, (3,), "The velocity")
        bias = None if bias is None else checks.shaped(bias, (6,), "The bias")
        try:
            return predict(pose, velocity, bias, self._rows[..., :MOTION_SIZE], self.imu.gravity)
        except ValueError:
            raise ShapeError(
                f"The batch shapes of the intervals {self.shape}, poses {pose.shape}, velocities "
                f"{velocity.shape[:-1]} and biases {np.shape(bias)[:-1]} do not match."
            ) from None

    def factors(
        self,
        pose: Any,
        velocity: Any,
        next_pose: Any,
        next_velocity: Any,
        bias: Any,
        *,
        gravity: Any = None,
        loss: Loss | None = None,
    ) -> Factors:
        """An IMU factor for each interval. Pass a `Vec3` variable as `gravity` to estimate it."""
        return inertial(
            pose,
            velocity,
            next_pose,
            next_velocity,
            bias,
            self._rows[..., :MOTION_SIZE],
            self.imu.gravity if gravity is None else gravity,
            noise=Noise._of(self._rows[..., MOTION_SIZE:], is_diagonal=False),
            loss=loss,
        )

    def bias_walk(self, bias: Any, next_bias: Any) -> Factors:
        """For each interval, a factor that lets the bias drift as far as its random walk does."""
        root = 1 / (self.imu.random_walks * np.sqrt(self._rows[..., layout.DURATION, np.newaxis]))
        return between(bias, next_bias, _NO_CHANGE, noise=Noise._of(root, is_diagonal=True))
