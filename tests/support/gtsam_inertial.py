"""The jobs of benchmarks/inertial.py in GTSAM, whose Python interface takes one sample a call."""

import gtsam
import numpy as np
from gtsam.imuBias import ConstantBias
from gtsam.symbol_shorthand import B, V, X

import factree as ft
from examples import kitti

Diagonal = gtsam.noiseModel.Diagonal


def parameters_of(imu):
    parameters = gtsam.PreintegrationParams(imu.gravity)
    parameters.setAccelerometerCovariance(np.eye(3) * imu.accelerometer_noise_density**2)
    parameters.setGyroscopeCovariance(np.eye(3) * imu.gyroscope_noise_density**2)
    parameters.setIntegrationCovariance(np.eye(3) * 1e-12)
    return parameters


class Integrator:
    """GTSAM holds a reading over its step, so each step gets the mean of its two samples."""

    def __init__(self, data, stamps, keyframes, per_second=1):
        self.parameters = parameters_of(data.imu)
        self.ends = stamps.searchsorted(keyframes)
        self.steps = (np.diff(stamps) / per_second).tolist()
        self.forces, self.rates = (
            (r[1:] + r[:-1]) / 2 for r in (data.accelerometer, data.gyroscope)
        )

    def __call__(self, interval, bias):
        motion = gtsam.PreintegratedImuMeasurements(self.parameters, bias)
        rows = slice(*self.ends[interval : interval + 2])
        integrate = motion.integrateMeasurement
        for sample in zip(self.forces[rows], self.rates[rows], self.steps[rows], strict=True):
            integrate(*sample)
        return motion


def predict(flight):
    integrate = Integrator(flight, flight.stamps, flight.true_stamps[flight.keyframes], 10**9)
    states = []
    for interval, row in enumerate(flight.keyframes[:-1]):
        bias = ConstantBias(*flight.biases[row].reshape(2, 3))
        start = gtsam.NavState(gtsam.Pose3(flight.poses[row].to_matrix()), flight.velocities[row])
        states.append(integrate(interval, bias).predict(start, bias))
    poses = ft.SE3.from_matrix([state.pose().matrix() for state in states])
    return poses, np.array([state.velocity() for state in states])


def preintegrate(drive):
    integrate = Integrator(drive, drive.times, drive.fix_times)
    bias = ConstantBias()
    return [integrate(interval, bias) for interval in range(len(drive.fixes) - 1)]


def _begin(drive, graph):
    pose, velocity = kitti.first_state(drive)
    state = gtsam.NavState(gtsam.Pose3(pose.to_matrix()), velocity)
    bias = ConstantBias()
    graph.addPriorPose3(X(0), state.pose(), Diagonal.Sigmas([0.1] * 3 + [kitti.GPS_SIGMA] * 3))
    graph.addPriorVector(V(0), velocity, Diagonal.Sigmas([1.0] * 3))
    graph.addPriorConstantBias(B(0), bias, Diagonal.Sigmas(kitti.BIAS_SIGMAS))
    return state, bias


def _measure(drive, graph, k, motion):
    graph.add(gtsam.ImuFactor(X(k - 1), V(k - 1), X(k), V(k), B(k - 1), motion))
    walk = Diagonal.Sigmas(drive.imu.random_walks * motion.deltaTij() ** 0.5)
    graph.add(gtsam.BetweenFactorConstantBias(B(k - 1), B(k), ConstantBias(), walk))
    if k % kitti.USE_EVERY == 0:
        graph.add(gtsam.GPSFactor(X(k), drive.fixes[k], Diagonal.Sigmas([kitti.GPS_SIGMA] * 3)))


def _insert(values, k, state, bias):
    values.insert(X(k), state.pose())
    values.insert(V(k), state.velocity())
    values.insert(B(k), bias)


def problem(drive):
    graph = gtsam.NonlinearFactorGraph()
    values = gtsam.Values()
    state, bias = _begin(drive, graph)
    _insert(values, 0, state, bias)
    for k, motion in enumerate(preintegrate(drive), 1):
        state = motion.predict(state, bias)
        _measure(drive, graph, k, motion)
        _insert(values, k, state, bias)
    return graph, values


def solve(problem):
    solved = gtsam.GaussNewtonOptimizer(*problem).optimize()
    return gtsam.utilities.extractPose3(solved)[:, 9:]


def live(drive):
    integrate = Integrator(drive, drive.times, drive.fix_times)
    isam = gtsam.ISAM2()
    positions = []
    for k in range(len(drive.fixes)):
        graph = gtsam.NonlinearFactorGraph()
        values = gtsam.Values()
        if k == 0:
            state, bias = _begin(drive, graph)
        else:
            motion = integrate(k - 1, bias)
            state = motion.predict(state, bias)
            _measure(drive, graph, k, motion)
        _insert(values, k, state, bias)
        isam.update(graph, values)
        state = gtsam.NavState(
            isam.calculateEstimatePose3(X(k)), isam.calculateEstimateVector(V(k))
        )
        bias = isam.calculateEstimateConstantBias(B(k))
        positions.append(state.position())
    return np.array(positions)
