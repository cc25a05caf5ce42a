"""KITTI: an IMU at 100 Hz fused with GPS over eight minutes of driving, in batch and live.

Only every fifth fix is used, and the others measure the error.
Usage: python examples/kitti.py DATA [OUTPUT.tum]
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import factree as ft

USE_EVERY = 5
GPS_SIGMA = 0.1  # m
BIAS_SIGMAS = [0.1] * 3 + [1e-3] * 3  # at the start

x, v, b = ft.Variables("x", ft.SE3), ft.Variables("v", ft.Vec3), ft.Variables("b", ft.Vec(6))


class Drive(NamedTuple):
    imu: ft.Imu
    times: np.ndarray
    accelerometer: np.ndarray
    gyroscope: np.ndarray
    fix_times: np.ndarray
    fixes: np.ndarray


def load(data):
    folder = Path(data, "imu")
    samples = np.loadtxt(folder / "KittiEquivBiasedImu.txt.gz", skiprows=1)
    noise = np.genfromtxt(folder / "KittiEquivBiasedImu_metadata.txt", names=True)
    # The first fix is followed by 1.9 s without samples, which preintegration would refuse.
    gps = np.loadtxt(folder / "KittiGps_converted.txt", skiprows=2, delimiter=",")
    imu = ft.Imu(
        accelerometer_noise_density=float(noise["AccelerometerSigma"]),
        gyroscope_noise_density=float(noise["GyroscopeSigma"]),
        accelerometer_random_walk=float(noise["AccelerometerBiasSigma"]),
        gyroscope_random_walk=float(noise["GyroscopeBiasSigma"]),
        gravity=[0, 0, -9.81],
    )
    return Drive(imu, samples[:, 0], samples[:, 2:5], samples[:, 5:8], gps[:, 0], gps[:, 1:])


def first_state(drive):
    """The car is moving already: level, and toward the second fix."""
    velocity = (drive.fixes[1] - drive.fixes[0]) / (drive.fix_times[1] - drive.fix_times[0])
    heading = ft.SO3.from_rpy([0, 0, np.arctan2(velocity[1], velocity[0])])
    return ft.SE3.from_parts(translation=drive.fixes[0], rotation=heading), velocity


def priors(drive):
    pose, velocity = first_state(drive)
    return (
        ft.prior(x[0], pose, noise=ft.Noise.sigma([GPS_SIGMA] * 3 + [0.1] * 3)),
        ft.prior(v[0], velocity, noise=ft.Noise.sigma(1.0)),
        ft.prior(b[0], np.zeros(6), noise=ft.Noise.sigma(BIAS_SIGMAS)),
    )


def graph_of(drive):
    """No value is set: the states start from the priors, by dead reckoning."""
    count = len(drive.fixes)
    graph = ft.Graph()
    motions = drive.imu.preintegrate(
        drive.times,
        accelerometer=drive.accelerometer,
        gyroscope=drive.gyroscope,
        keyframes=drive.fix_times,
    )
    i = np.arange(count - 1)
    j = np.arange(1, count)
    used = np.arange(USE_EVERY, count, USE_EVERY)
    for prior in priors(drive):
        graph.add(prior)
    graph.add(motions.factors(x[i], v[i], x[j], v[j], b[i]))
    graph.add(motions.bias_walk(b[i], b[j]))
    graph.add(ft.position(x[used], drive.fixes[used], noise=ft.Noise.sigma(GPS_SIGMA)))
    return graph


def batch(drive):
    return ft.solve(graph_of(drive))[x[0 : len(drive.fixes)]]


def live(drive):
    """Returns each pose as it was estimated at its own time."""
    smoother = ft.Smoother()
    stream = drive.imu.stream(drive.fix_times[0])
    gps_noise = ft.Noise.sigma(GPS_SIGMA)
    (pose, velocity) = first_state(drive)
    bias = np.zeros(6)
    arrived = drive.times.searchsorted(drive.fix_times) + 1
    poses = []
    for k, time in enumerate(drive.fix_times):
        new = slice(arrived[k - 1] if k else 0, arrived[k])
        stream.push(
            drive.times[new], accelerometer=drive.accelerometer[new], gyroscope=drive.gyroscope[new]
        )
        if k == 0:
            for prior in priors(drive):
                smoother.add(prior)
        else:
            motion = stream.take(time, bias=bias)
            pose, velocity = motion.predict(pose, velocity)
            smoother.add(motion.factors(x[k - 1], v[k - 1], x[k], v[k], b[k - 1]))
            smoother.add(motion.bias_walk(b[k - 1], b[k]))
            if k % USE_EVERY == 0:
                smoother.add(ft.position(x[k], drive.fixes[k], noise=gps_noise))
        smoother.set(x[k], pose)
        smoother.set(v[k], velocity)
        smoother.set(b[k], bias)
        smoother.update()
        pose = smoother[x[k]]
        velocity = smoother[v[k]]
        bias = smoother[b[k]]
        poses.append(pose)
    return ft.SE3.stack(poses)


def error(drive, positions):
    """RMS, at the fixes that were withheld."""
    withheld = np.arange(len(drive.fixes)) % USE_EVERY != 0
    return np.sqrt(np.square(positions - drive.fixes)[withheld].sum(axis=1).mean())


def main(data, output=None):
    drive = load(data)
    poses = {"batch": batch(drive), "live": live(drive)}
    errors = {name: error(drive, each.translation) for name, each in poses.items()}
    for name, metres in errors.items():
        print(f"{name}: {metres:.2f} m RMS at the withheld fixes")
    if output:
        ft.write_trajectory(output, poses["batch"], drive.fix_times)
    return errors


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
