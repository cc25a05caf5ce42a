"""What the readers of logs return."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from factree.errors import FormatError
from factree.fusion.series import Series
from factree.geometry.spatial import SE3
from factree.runtime.arrays import Floats

NO_TOPIC = "none"


@dataclass
class Log:
    series: dict[str, Series] = field(default_factory=dict)
    """By role: "imu", "gnss", "positions" or "odometry"."""
    imu_mounting: SE3 | None = None
    """The IMU's pose in the vehicle's frame."""
    antenna: Floats | None = None
    """In the IMU's frame."""
    notes: list[str] = field(default_factory=list)


def choose_topic(path: Path, role: str, found: Collection[str], asked: str | None) -> str | None:
    names = ", ".join(sorted(found))
    if asked == NO_TOPIC:
        return None
    if asked is not None:
        for name in found:
            if name.lstrip("/") == asked.lstrip("/"):
                return name
        raise FormatError(f"{path} has no {role} topic {asked}. It has {names or 'none'}.")
    if len(found) > 1:
        raise FormatError(
            f"{path} has several {role} topics: {names}. Choose one with --{role} NAME, or in "
            f"Python with {role}=NAME."
        )
    return next(iter(found), None)
