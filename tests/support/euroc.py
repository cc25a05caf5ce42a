"""A flight of the EuRoC data set, and its prediction a second at a time."""

from typing import NamedTuple

import numpy as np

import factree as ft
from tests.support.places import DATA

SECOND = 40  # rows of EuRoC's ground truth


class Euroc(NamedTuple):
    imu: ft.Imu
    stamps: np.ndarray
    accelerometer: np.ndarray
    gyroscope: np.ndarray
    true_stamps: np.ndarray
    poses: ft.SE3
    velocities: np.ndarray
    biases: np.ndarray

    @classmethod
    def load(cls):
        def table(name, width):
            kinds = [("stamp", np.int64), ("rest", float, width)]
            return np.loadtxt(DATA / "imu" / "euroc_V1_02" / name, kinds, delimiter=",")

        samples = table("imu0.csv.gz", 6)
        truth = table("groundtruth.csv.gz", 16)
        truth = truth[truth["stamp"] <= samples["stamp"][-1]]
        readings = samples["rest"]
        states = truth["rest"]
        imu = ft.Imu(
            accelerometer_noise_density=2e-3,
            gyroscope_noise_density=1.6968e-4,
            accelerometer_random_walk=3e-3,
            gyroscope_random_walk=1.9393e-5,
            gravity=[0, 0, -9.81],
        )
        poses = ft.SE3.from_xyz_wxyz(states[:, :7])
        biases = np.roll(states[:, 10:], 3, axis=1)
        measured = samples["stamp"], readings[:, 3:], readings[:, :3]
        return cls(imu, *measured, truth["stamp"], poses, states[:, 7:10], biases)

    @property
    def keyframes(self):
        return np.arange(0, len(self.true_stamps), SECOND)

    def errors(self, poses, velocities):
        """RMS of position, rotation and velocity, at the end of each second."""
        ends = self.keyframes[1:]
        misses = (
            poses.translation - self.poses.translation[ends],
            poses.rotation.local(self.poses.rotation[ends]),
            velocities - self.velocities[ends],
        )
        return np.sqrt(np.square(misses).sum(axis=2).mean(axis=1))


def predict_ours(flight):
    starts = flight.keyframes[:-1]
    return flight.imu.preintegrate(
        flight.stamps,
        accelerometer=flight.accelerometer,
        gyroscope=flight.gyroscope,
        keyframes=flight.true_stamps[flight.keyframes],
        bias=flight.biases[starts],
        time_unit="ns",
    ).predict(flight.poses[starts], flight.velocities[starts])
