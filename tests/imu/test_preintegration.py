"""Preintegration against exact motions, finite differences, Monte Carlo and GTSAM."""

import dataclasses
import pickle

import numpy as np
import pytest

import factree as ft

NOISE = {
    "accelerometer_noise_density": 2e-3,
    "gyroscope_noise_density": 1.7e-4,
    "accelerometer_random_walk": 3e-3,
    "gyroscope_random_walk": 2e-5,
}
IMU = ft.Imu(**NOISE, gravity=[0, 0, -9.81])
MOUNTED = ft.Imu(
    **NOISE, gravity=[0.3, 9.8, 0.1], mounting=ft.SE3.exp([0.6, -0.4, 0.9, 1.0, -2.0, 0.5])
)
BIAS = np.array([0.1, -0.2, 0.05, 0.02, -0.01, 0.03])
EPOCH = 1_403_715_523_912_140_001  # in nanoseconds, and no double
BOTH = pytest.mark.parametrize("imu", [IMU, MOUNTED], ids=["plain", "mounted"])


def readings(run, rows=slice(None)):
    return {"accelerometer": run.accelerometer[rows], "gyroscope": run.gyroscope[rows]}


def difference(motion, reference):
    turn = reference.rotation.local(motion.rotation)
    parts = motion.position - reference.position, turn, motion.velocity - reference.velocity
    return np.concatenate(parts, axis=-1)


def correlation_gap(covariance, reference):
    scale = np.sqrt(reference.diagonal())
    return abs((covariance - reference) / scale / scale[:, np.newaxis]).max()


@BOTH
def test_prediction_converges_to_the_truth_at_second_order(imu):
    """The keyframes lie between samples."""
    truth = ft.simulate_imu(imu, 4, rate=1000, noisy=False)
    at = np.array([13, 1007, 1009, 3501])
    misses = []
    for rate in (50, 200):
        run = ft.simulate_imu(imu, 4, rate=rate, bias=BIAS, noisy=False)
        motion = imu.preintegrate(run.times, **readings(run), keyframes=at / 1000, bias=BIAS)
        pose, velocity = motion.predict(truth.poses[at[:-1]], truth.velocities[at[:-1]])
        miss = pose.local(truth.poses[at[1:]]), velocity - truth.velocities[at[1:]]
        misses.append(abs(np.hstack(miss)).max())
    assert misses[1] < 2e-4
    assert misses[0] > 12 * misses[1]


@BOTH
def test_the_bias_jacobian_matches_finite_differences(imu):
    run = ft.simulate_imu(imu, 2)

    def integrate(bias):
        return imu.preintegrate(run.times, **readings(run), keyframes=[0.012, 1.5], bias=bias)[0]

    motion = integrate(BIAS)
    columns = [difference(integrate(BIAS + 1e-6 * step), motion) / 1e-6 for step in np.eye(6)]
    assert np.allclose(motion.bias_jacobian, np.transpose(columns), atol=1e-4)

    other = BIAS + 2e-3
    start = (run.poses[0], run.velocities[0])
    exact = integrate(other).predict(*start)
    corrected = motion.predict(*start, other)
    assert abs(exact[0].local(corrected[0])).max() < 1e-4
    assert abs(exact[1] - corrected[1]).max() < 2e-4
    assert abs(exact[1] - motion.predict(*start)[1]).max() > 1e-2


@BOTH
def test_the_covariance_matches_monte_carlo(imu):
    """Trials follow each other in one array. The readings at the keyframes are left exact, since
    their noise times the lever arm belongs to the velocity variable, not to the motion."""
    imu = dataclasses.replace(imu, gyroscope_noise_density=2e-3)  # so that every block matters
    run = ft.simulate_imu(imu, 1, noisy=False)
    trials = 4000
    random = np.random.default_rng(1)
    count = len(run.times)
    noise = random.normal(0, 2e-3 * 200**0.5, (2, trials, count, 3))
    noise[:, :, [0, -1]] = 0
    times = np.arange(trials * count) / 200
    noisy = imu.preintegrate(
        times,
        accelerometer=(run.accelerometer + noise[0]).reshape(-1, 3),
        gyroscope=(run.gyroscope + noise[1]).reshape(-1, 3),
        keyframes=times.reshape(trials, count)[:, [0, -1]].ravel(),
    )[::2]
    exact = imu.preintegrate(run.times, **readings(run), keyframes=[0, 1])[0]
    errors = difference(noisy, exact)
    assert correlation_gap(errors.T @ errors / trials, exact.covariance) < 0.07
    mean_square = (errors * np.linalg.solve(exact.covariance, errors.T).T).sum() / trials
    assert mean_square == pytest.approx(9, rel=0.03)


def test_motion_and_covariance_match_gtsam():
    """GTSAM holds each reading over its step, so it gets the same signal in short steps."""
    gtsam = pytest.importorskip("gtsam")
    run = ft.simulate_imu(IMU, 1, bias=BIAS)
    ours = IMU.preintegrate(run.times, **readings(run), keyframes=[0, 1], bias=BIAS)[0]
    parameters = gtsam.PreintegrationParams.MakeSharedU(9.81)
    parameters.setAccelerometerCovariance(np.eye(3) * IMU.accelerometer_noise_density**2)
    parameters.setGyroscopeCovariance(np.eye(3) * IMU.gyroscope_noise_density**2)
    parameters.setIntegrationCovariance(np.zeros((3, 3)))
    theirs = gtsam.PreintegratedImuMeasurements(
        parameters, gtsam.imuBias.ConstantBias(BIAS[:3], BIAS[3:])
    )
    columns = np.hstack([run.accelerometer, run.gyroscope]).T
    middles = (np.arange(10_000) + 0.5) / 10_000
    for row in np.transpose([np.interp(middles, run.times, column) for column in columns]):
        theirs.integrateMeasurement(row[:3], row[3:], 1e-4)
    assert np.allclose(ours.position, theirs.deltaPij(), atol=3e-4)
    assert np.allclose(ours.velocity, theirs.deltaVij(), atol=5e-4)
    assert np.allclose(ours.rotation.to_matrix(), theirs.deltaRij().matrix(), atol=2e-5)

    # GTSAM's errors are those of the rotation vector, the position and the velocity.
    change = np.eye(9)[[3, 4, 5, 0, 1, 2, 6, 7, 8]]
    change[3:6, :3] = gtsam.Rot3.ExpmapDerivative(ours.rotation.log())
    assert correlation_gap(change @ theirs.preintMeasCov() @ change.T, ours.covariance) < 2e-3


def test_part_of_one_step_has_a_sound_covariance():
    run = ft.simulate_imu(IMU, 0.1)
    motion = IMU.preintegrate(run.times, **readings(run), keyframes=[0.011, 0.012])[0]
    density = IMU.accelerometer_noise_density
    time = 1e-3
    expected = density**2 * np.array([[time**3 / 3, time**2 / 2], [time**2 / 2, time]])
    assert np.allclose(motion.covariance[::6, ::6], expected, rtol=1e-5, atol=0)


def test_each_interval_may_have_its_own_bias():
    run = ft.simulate_imu(IMU, 1)
    ends = [0, 0.4, 1]
    both = IMU.preintegrate(run.times, **readings(run), keyframes=ends, bias=[BIAS, -BIAS])
    second = IMU.preintegrate(run.times, **readings(run), keyframes=ends[1:], bias=-BIAS)
    assert np.array_equal(both[1].velocity, second[0].velocity)
    assert np.array_equal(both.bias, [BIAS, -BIAS])
    assert np.allclose(both.duration, [0.4, 0.6])


@pytest.mark.parametrize("block", [1, 3, 500])
def test_a_stream_gives_what_a_batch_gives(block):
    run = ft.simulate_imu(MOUNTED, 2)
    stamps = EPOCH + 5_000_000 * np.arange(len(run.times))
    ends = EPOCH + np.array([1, 2_000_001, 5_000_000, 700_002_003, 1_500_000_000, 2_000_000_000])
    batch = MOUNTED.preintegrate(stamps, **readings(run), keyframes=ends, bias=BIAS, time_unit="ns")
    stream = MOUNTED.stream(ends[0], time_unit="ns")
    taken = []
    for first in range(0, len(stamps), block):
        rows = first if block == 1 else slice(first, first + block)
        stream.push(stamps[rows], **readings(run, rows))
        while len(taken) < len(batch) and stream.covers(end := ends[len(taken) + 1]):
            assert stream.peek(end).duration == pytest.approx(batch[len(taken)].duration)
            taken.append(stream.take(end, bias=BIAS))
            stream = pickle.loads(pickle.dumps(stream))
    for ours, theirs in zip(taken, batch, strict=True):
        assert abs(difference(ours, theirs)).max() < 1e-13
        assert correlation_gap(ours.covariance, theirs.covariance) < 1e-9


def test_large_stamps_keep_their_digits():
    run = ft.simulate_imu(IMU, 1)
    small = IMU.preintegrate(run.times, **readings(run), keyframes=[1e-9, 1])
    stamps = EPOCH + 5_000_000 * np.arange(len(run.times))
    for kind in (np.int64, np.uint64):
        large = IMU.preintegrate(
            stamps.astype(kind), **readings(run), keyframes=[EPOCH + 1, stamps[-1]], time_unit="ns"
        )
        assert large.duration[0] == pytest.approx(1 - 1e-9, abs=1e-15)
        assert abs(difference(large, small)).max() < 1e-12
    rounded = IMU.preintegrate(
        stamps, **readings(run), keyframes=stamps[[0, -1]].astype(float), time_unit="ns"
    )
    unix = IMU.preintegrate(stamps / 1e9, **readings(run), keyframes=stamps[[0, -1]] / 1e9)
    assert abs(difference(rounded, small)).max() < 1e-5
    assert abs(difference(unix, small)).max() < 1e-5


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


TIMES = np.arange(201) / 200
STILL = np.tile([0, 0, 9.81], (201, 1))
GAPPED = TIMES + 0.1 * (TIMES >= 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"times": changed(TIMES, 7, TIMES[6])}, "sample 7, 0.03, repeats the time of sample 6"),
        ({"times": changed(TIMES, 7, 0.001)}, "sample 7, 0.001, goes back"),
        ({"times": changed(TIMES, 7, np.nan)}, "sample 7 is NaN"),
        ({"times": GAPPED}, "gap of 0.105 s before sample 100"),
        ({"times": EPOCH + 5_000_000 * np.arange(201)}, r'Sample \d+ .* time_unit="ns"'),
        ({"times": (EPOCH + 5e6 * np.arange(201))}, 'time_unit="ns"'),
        ({"times": np.arange(201)}, 'time_unit="ms"'),
        ({"time_unit": "ns"}, 'time_unit="s"'),
        ({"time_unit": "seconds"}, "time_unit must be"),
        ({"times": (TIMES + 46534).astype(np.float32)}, "float32, which has rounded"),
        ({"times": TIMES.astype(str)}, "must be numbers"),
        ({"keyframes": [0, 0.5, 0.5]}, "keyframe 2, 0.5, repeats"),
        ({"keyframes": [0, 1.001]}, "Keyframe 1, at 1.001000 s, is outside"),
        ({"keyframes": [-0.001, 1]}, "Keyframe 0"),
        ({"keyframes": [0.5]}, "two keyframes"),
        ({"gyroscope": changed(STILL, 9, np.inf)}, "gyroscope's sample 9"),
        ({"gyroscope": STILL.T}, r"shape \(201, 3\)"),
        ({"accelerometer": STILL * 1e300}, "interval 0 is not finite"),
        ({"bias": [0, 0, 0]}, "The bias must have shape"),
        ({"max_gap": -1}, "max_gap must be"),
    ],
)
def test_bad_samples_are_named(change, message):
    given = {"times": TIMES, "accelerometer": STILL, "gyroscope": 0 * STILL, "keyframes": [0, 1]}
    with pytest.raises(ft.FactreeError, match=message):
        IMU.preintegrate(**given | change)


def test_a_gap_can_be_bridged_or_left_out():
    still = {"accelerometer": STILL, "gyroscope": 0 * STILL}
    bridged = IMU.preintegrate(GAPPED, **still, keyframes=[0, 1], max_gap=0.2)
    assert np.allclose(bridged.velocity, [0, 0, 9.81])
    for ends in ([0, 0.495], [0.6, 1.1]):
        assert IMU.preintegrate(GAPPED, **still, keyframes=ends).duration == pytest.approx(
            ends[1] - ends[0]
        )


def test_a_stream_survives_what_it_refuses():
    stream = IMU.stream(0.0)
    one = {"accelerometer": [0.0, 0.0, 9.81], "gyroscope": [0.0] * 3}
    with pytest.raises(ft.InvalidValueError, match="two samples"):
        stream.take(0.1)
    for time in GAPPED:
        stream.push(time, **one)
    stream.take(0.3)
    for call, message in (
        (lambda: stream.push(1.1, **one), "sample 201, 1.1, repeats"),
        (lambda: stream.push(1.2, **one | {"gyroscope": [0.0, np.nan, 0.0]}), "sample 201"),
        (lambda: stream.push(1.2, **one | {"gyroscope": 0.0}), "shape"),
        (lambda: stream.take(0.3), "not after the last"),
        (lambda: stream.take(1.2), "outside the samples"),
        (lambda: stream.take(0.7), "gap of 0.105 s before sample 100"),
    ):
        with pytest.raises(ft.FactreeError, match=message):
            call()
    stream.skip(0.6)
    assert np.allclose(stream.take(1.1).velocity, [0, 0, 9.81 / 2])

    mistaken = IMU.stream(EPOCH)
    for k in range(3):
        mistaken.push(EPOCH + 5_000_000 * k, **one)
    with pytest.raises(ft.InvalidValueError, match='time_unit="ns"'):
        mistaken.take(EPOCH + 10_000_000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gyroscope_noise_density": 0}, r"rad/s/sqrt\(Hz\)"),
        ({"accelerometer_random_walk": "3e-3"}, "accelerometer_random_walk"),
        ({"gravity": 9.81}, "where z is up"),
        ({"mounting": np.eye(4)}, "one SE3"),
    ],
)
def test_a_bad_sensor_is_refused(change, message):
    with pytest.raises(ft.FactreeError, match=message):
        dataclasses.replace(IMU, **change)


@pytest.mark.parametrize("gravity", [[0, 0, -9.81], [0, 0, 9.81], [0, -9.81, 0]])
def test_rest_gives_the_tilt_and_the_bias(gravity):
    imu = dataclasses.replace(MOUNTED, gravity=gravity)
    attitude = ft.SO3.from_rpy([2.5, -0.4, 1.0])
    random = np.random.default_rng(0)
    force = (attitude @ imu.mounting.rotation).inverse() @ -imu.gravity
    rest = imu.at_rest(
        TIMES,
        accelerometer=1.01 * force + random.normal(0, 0.03, STILL.shape),
        gyroscope=BIAS[3:] + random.normal(0, 0.002, STILL.shape),
    )
    assert np.allclose(rest.rotation.inverse() @ gravity, attitude.inverse() @ gravity, atol=0.01)
    assert np.allclose(rest.bias, [*(0.01 * force), *BIAS[3:]], atol=[0.01] * 3 + [5e-4] * 3)
    if gravity[2]:
        assert rest.rotation.to_rpy()[2] == pytest.approx(0, abs=1e-12)


def test_rest_refuses_motion_and_wrong_units():
    run = ft.simulate_imu(IMU, 3)
    with pytest.raises(ft.InvalidValueError, match="not at rest: by sample"):
        IMU.at_rest(run.times, **readings(run))
    with pytest.raises(ft.InvalidValueError, match=r"reads 1, but gravity is 9\.81"):
        IMU.at_rest(TIMES, accelerometer=STILL / 9.81, gyroscope=0 * STILL)
