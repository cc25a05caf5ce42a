"""Reads ROS 1 and ROS 2 bags."""

import struct
from array import array
from collections.abc import Callable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from factree.errors import FactreeError, FormatError
from factree.fusion.extra import optional
from factree.fusion.log import Log, choose_topic
from factree.fusion.series import VELOCITY, YAW_RATE, Series
from factree.geometry.spatial import SE3
from factree.runtime.arrays import Floats

_TYPES = {
    "imu": "sensor_msgs/msg/Imu",
    "gnss": "sensor_msgs/msg/NavSatFix",
    "odometry": "nav_msgs/msg/Odometry",
}
_VEHICLE_FRAME = "base_link"
_xyz = attrgetter("x", "y", "z")
_xyzw = attrgetter("x", "y", "z", "w")


def _imu_numbers(message: Any) -> list[float]:
    return [
        *_xyz(message.angular_velocity),
        message.angular_velocity_covariance[0],
        *_xyz(message.linear_acceleration),
        message.linear_acceleration_covariance[0],
    ]


def _odometry_numbers(message: Any) -> list[float]:
    pose = message.pose.pose
    twist = message.twist.twist
    return [
        *_xyz(pose.position),
        *_xyzw(pose.orientation),
        *_xyz(twist.linear),
        twist.angular.z,
        *message.twist.covariance[:15:7],
    ]


def _fix_numbers(message: Any) -> list[float]:
    place = message.latitude, message.longitude, message.altitude
    return [*place, *message.position_covariance[::4], message.status.status]


_NUMBERS: dict[str, Callable[[Any], list[float]]] = {
    "imu": _imu_numbers,
    "gnss": _fix_numbers,
    "odometry": _odometry_numbers,
}
# The same numbers, at the end of a message in either version of ROS.
_TAILS = {
    "imu": struct.Struct("<4d64x4d64x"),
    "odometry": struct.Struct("<7d288x3d16xdd48xd48xd168x"),
}
_STAMP = struct.Struct("<4xiI")


class _Topic:
    """Decoding by the library takes too long for an hour at 200 Hz. So it decodes the first message
    of each length, and if fixed offsets give the same numbers, they serve for the rest."""

    def __init__(self, role: str, name: str, decode: Callable[[bytes, str], Any]) -> None:
        self.role = role
        self.name = name
        self.first: Any = None
        self._decode = decode
        self._tail = _TAILS.get(role)
        self._plain_lengths: set[int] = set()
        self._times = array("d")
        self._numbers = array("d")

    def add(self, raw: bytes) -> None:
        if self._tail and len(raw) in self._plain_lengths:
            seconds, nanoseconds = _STAMP.unpack_from(raw)
            self._numbers.extend(self._tail.unpack_from(raw, -self._tail.size))
        else:
            message = self._decode(raw, _TYPES[self.role])
            self.first = self.first or message
            seconds = message.header.stamp.sec
            nanoseconds = message.header.stamp.nanosec
            self._numbers.extend(numbers := _NUMBERS[self.role](message))
            if self._tail and any(numbers):
                at_offsets = (
                    *_STAMP.unpack_from(raw),
                    *self._tail.unpack_from(raw, -self._tail.size),
                )
                if at_offsets == (seconds, nanoseconds, *numbers):
                    self._plain_lengths.add(len(raw))
        self._times.append(seconds + 1e-9 * nanoseconds)

    def series(self, notes: list[str]) -> Series:
        times = np.array(self._times)
        table = np.array(self._numbers).reshape(len(times), -1)
        if self.role == "imu":
            rate, rate_variance, force, force_variance = np.hsplit(table, [3, 4, 7])
            is_absent = ((rate_variance == -1) | (force_variance == -1))[:, 0]
            series = Series(self.name, times, np.hstack([force, rate]))
            return series.without(is_absent, "a field is absent")
        if self.role == "gnss":
            rows, status = np.hsplit(table, [6])
            return Series(self.name, times, rows).without(status[:, 0] < 0, "no fix")
        poses, rows = np.hsplit(table, [7])
        if not rows[:, VELOCITY].any() and np.ptp(poses, axis=0).any():
            notes.append(f"{self.name} has no twist, so its poses were differenced.")
            return _from_poses(Series(self.name, times, poses).in_order(), rows.shape[1])
        return Series(self.name, times, rows)


def _from_poses(poses: Series, width: int) -> Series:
    path = SE3.from_xyz_xyzw(poses.rows)
    steps = np.diff(poses.times)
    twists: Floats = path[:-1].local(path[1:]) / steps[:, np.newaxis]
    rows = np.zeros((len(steps), width))
    rows[:, VELOCITY] = twists[:, :3]
    rows[:, YAW_RATE] = twists[:, 5]
    return Series(poses.name, poses.times[:-1] + steps / 2, rows, poses.left_out)


class _Frames:
    """The tree of static transforms."""

    def __init__(self) -> None:
        self._parents: dict[str, tuple[str, SE3]] = {}

    def add(self, message: Any) -> None:
        for each in message.transforms:
            numbers = [*_xyz(each.transform.translation), *_xyzw(each.transform.rotation)]
            parent = each.header.frame_id.lstrip("/")
            self._parents[each.child_frame_id.lstrip("/")] = parent, SE3.from_xyz_xyzw(numbers)

    def _in_root(self, frame: str) -> tuple[str, SE3]:
        frame = frame.lstrip("/")
        pose = SE3.identity()
        for _ in range(len(self._parents) + 1):
            if frame not in self._parents:
                return frame, pose
            frame, step = self._parents[frame]
            pose = step @ pose
        raise FormatError(f"tf_static makes {frame} its own ancestor.")

    def pose(self, frame: str, within: str) -> SE3 | None:
        root, pose = self._in_root(frame)
        other_root, reference = self._in_root(within)
        return reference.inverse() @ pose if root and root == other_root else None


def _add_mountings(log: Log, topics: Mapping[str, _Topic], frames: _Frames) -> None:
    firsts = {role: topic.first for role, topic in topics.items()}
    vehicle = firsts["odometry"].child_frame_id if "odometry" in firsts else _VEHICLE_FRAME
    imu = firsts["imu"].header.frame_id if "imu" in firsts else vehicle
    log.imu_mounting = frames.pose(imu, vehicle)
    if "gnss" in firsts and (antenna := frames.pose(firsts["gnss"].header.frame_id, imu)):
        log.antenna = antenna.translation


def _read(path: Path, reader: Any, asked: Mapping[str, str | None]) -> Log:
    log = Log()
    topics = {}
    filled = [each for each in reader.connections if each.msgcount]
    for role, kind in _TYPES.items():
        found = {each.topic for each in filled if each.msgtype == kind}
        if name := choose_topic(path, role, found, asked[role]):
            topics[name] = _Topic(role, name, reader.deserialize)
    if not topics:
        raise FormatError(f"{path} has no messages of type {', '.join(_TYPES.values())}.")
    frames = _Frames()
    needed = [each for each in filled if each.topic in topics or each.topic.endswith("tf_static")]
    for connection, _, raw in reader.messages(needed):
        if topic := topics.get(connection.topic):
            topic.add(raw)
        else:
            frames.add(reader.deserialize(raw, connection.msgtype))
    by_role = {topic.role: topic for topic in topics.values() if topic.first}
    log.series = {role: topic.series(log.notes) for role, topic in by_role.items()}
    _add_mountings(log, by_role, frames)
    if unused := sorted({each.topic for each in filled} - {each.topic for each in needed}):
        log.notes.append(f"Not read: {', '.join(unused)}.")
    return log


def read_bag(path: Path, asked: Mapping[str, str | None]) -> Log:
    types = optional("rosbags.typesys")
    # Bags from before ROS 2 Iron hold no definitions.
    standard = types.get_typestore(types.Stores.ROS2_HUMBLE)
    open_bag = optional("rosbags.highlevel").AnyReader
    try:
        with open_bag([path], default_typestore=standard) as reader:
            return _read(path, reader, asked)
    except (FactreeError, MemoryError, PermissionError):
        raise
    except Exception as error:  # damage surfaces as errors of SQLite, of decompressors and more
        raise FormatError(
            f"{path} cannot be read as a ROS bag: {str(error).rstrip('.')}. If the recording was "
            "cut short, repair it with `rosbag reindex`, `ros2 bag reindex` or `mcap recover`."
        ) from None
