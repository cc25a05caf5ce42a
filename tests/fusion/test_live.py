"""A live `Fusion` against drives whose truth is known, and against the batch solve."""

import subprocess
import sys

import numpy as np
import pytest

import factree as ft
from tests.support.places import ENVIRONMENT, ROOT

pytest.importorskip("rosbags")
pymap3d = pytest.importorskip("pymap3d")

from tests.fusion.drives import EPOCH, ORIGIN, Car, Drive, falsify, rms, slope  # noqa: E402


def live(**settings):
    return ft.Fusion(**{"origin": ORIGIN, "lag_seconds": 2} | settings)


def errors_of(states, truth, since):
    """In position, and their squares in standard deviations."""
    states = [state for state in states if state.time > EPOCH + since]
    times = np.array([state.time for state in states]) - EPOCH
    errors = np.array([state.pose.translation for state in states]) - truth(times)
    weights = np.linalg.inv([state.covariance[:3, :3] for state in states])
    return errors, np.einsum("ni,nij,nj->n", errors, weights, errors)


@pytest.mark.parametrize(
    "absent", [None, *(pytest.param(role, marks=pytest.mark.slow) for role in ("imu", "odometry"))]
)
def test_late_and_false_fixes_with_any_mounting_and_heading(absent):
    car = Car(2)
    drive = car.drive(40, scale=1.06, delay=0.15, gyroscope_bias=0.03)
    false = falsify(car.rng, drive.fixes)
    if absent:
        setattr(drive, absent, None)
    fusion = live()
    states = drive.states(fusion, 0.73, lambda role, _: 0.7 * (role == "fixes"))
    errors, squares = errors_of(states, car.position, 15)
    assert rms(errors) < 0.7
    assert squares.mean() < 5
    status = fusion.status()
    assert status["sensors"]["gnss"]["false"] == len(false)
    assert status["estimated"]["fix_delay"]["value"] == pytest.approx(0.15, abs=0.04)

    last = states[-1]
    assert last.time == (drive.odometry if absent == "imu" else drive.imu)[-1, 0]
    batch = drive.fusion().solve()
    assert np.linalg.norm(last.pose.translation - batch.poses.translation[-1]) < 0.2
    assert np.linalg.norm(last.velocity - batch.velocities[-1]) < 0.1
    spreads = np.sqrt(np.diag(last.covariance) / np.diag(batch.covariances[-1]))
    np.testing.assert_allclose(spreads, 1, atol=0.3)
    expected = pymap3d.enu2geodetic(*last.pose.translation, *ORIGIN)
    np.testing.assert_allclose(last.geodetic(), expected)


def test_the_order_of_arrival_hardly_matters():
    car = Car(3, imu_place=(1.5, -0.5, 0.8), antenna=(-1, 0.4, 2))
    turn = ft.SO3.from_scipy(car.mounting)
    mounting = ft.SE3.from_parts(translation=car.imu_place, rotation=turn)
    drive = car.drive(17, imu_rate=25, sigma=0.1)

    def jumbled(role, times):
        return car.rng.uniform(0, 1.4, len(times)) * (times > EPOCH + 13)

    ends = []
    for lateness in (lambda role, times: 0, jumbled):
        fusion = live(imu_mounting=mounting, antenna=mounting.inverse() @ car.antenna)
        first = Drive(*(own[own[:, 0] < EPOCH + 12] for own in drive.tables()))
        rest = Drive(*(own[own[:, 0] >= EPOCH + 12] for own in drive.tables()))
        first.add_to(fusion).state()
        ends.append(rest.states(fusion, 0.25, lateness)[-1])
        assert not any(own["left_out"] for own in fusion.status()["sensors"].values())
    punctual, late = ends
    assert np.linalg.norm(late.pose.translation - punctual.pose.translation) < 0.01
    time = np.array([late.time - EPOCH])
    assert rms(late.pose.translation - car.position(time)) < 0.2
    assert rms(late.velocity - slope(car.position, time)) < 0.15


class Parked(Car):
    """It stands for longer than a start looks back, and then pulls away."""

    def progress(self, times):
        return 2 * np.logaddexp(0, (times - 40) / 2)

    def position(self, times):
        return super().position(self.progress(times))

    def attitude(self, times):
        plain = Car(0, self.hills)
        plain.heading = self.heading
        return plain.attitude(self.progress(times))


@pytest.mark.slow
@pytest.mark.parametrize("absent", [None, "odometry", "fixes"])
def test_a_long_wait_before_the_first_motion(absent):
    car = Parked(5, hills=0)
    drive = car.drive(70, imu_rate=25)
    if absent:
        setattr(drive, absent, None)
    states = drive.states(live(), 1.0)

    def truth(times):
        if absent != "fixes":
            return car.position(times)
        return car.attitude(np.zeros(1)).inv().apply(car.position(times))

    errors, squares = errors_of(states, truth, 10)
    assert rms(errors) < (1.5 if absent == "fixes" else 0.7)
    assert squares.mean() < 5
    assert (states[20].covariance[5, 5] > 1) == (absent != "fixes")
    assert states[-1].is_absolute == (absent != "fixes")


@pytest.mark.slow
def test_fixes_that_begin_late_stop_and_leap():
    car = Car(6)
    drive = car.drive(150, imu_rate=25)
    seconds = drive.fixes[:, 0] - EPOCH
    drive.fixes[seconds > 120, 1] += 30
    drive.fixes = drive.fixes[(seconds > 10) & (abs(seconds - 65) > 35)]
    fusion = live()
    states = drive.states(fusion, 1.0)
    assert [state.is_absolute for state in states[::6]][:3] == [False, False, True]
    _, squares = errors_of([own for own in states if own.time < EPOCH + 128], car.position, 15)
    assert squares.mean() < 5
    # A leap that lasts is no false fix.
    errors, _ = errors_of(states, lambda times: car.position(times) + np.array([30, 0, 0]), 145)
    assert rms(errors) < 2
    assert len(fusion._live.inbox.series["imu"]) < 62 * 25
    assert fusion._live.tracker.smoother.variable_count < 200


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "seconds", "lag"), [(0, 3, 2), (1, 6, 2), (2, 6, 30)])
def test_a_false_fix_after_a_dropout_is_taken_back(seed, seconds, lag):
    car = Car(seed)
    drive = car.drive(40 + seconds, imu_rate=25)
    kept = [abs(own[:, 0] - EPOCH - 30 - seconds / 2) > seconds / 2 for own in drive.tables()]
    drive = Drive(drive.imu[kept[0]], drive.fixes[kept[1]])
    drive.fixes[60, 1:3] += 2 * seconds
    fusion = live(lag_seconds=lag)
    errors, squares = errors_of(drive.states(fusion, 0.5), car.position, 32 + seconds)
    assert np.linalg.norm(errors, axis=1).max() < 2
    assert squares.mean() < 5
    assert fusion.status()["sensors"]["gnss"]["false"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_heading_that_was_lost_in_a_long_gap_is_found_again(seed):
    car = Car(seed)
    drive = car.drive(70, imu_rate=25)
    drive = Drive(*(own[abs(own[:, 0] - EPOCH - 42) > 14] for own in (drive.imu, drive.fixes)))
    errors, squares = errors_of(drive.states(live(), 1.0), car.position, 59)
    assert rms(errors) < 1.2
    assert squares.mean() < 5


@pytest.mark.slow
def test_a_fix_as_late_as_the_lag_counts_when_states_are_seldom_asked_for():
    car = Car(4)
    drive = car.drive(30, imu_rate=25)
    drive.odometry = None
    fusion = live()
    states = drive.states(fusion, 1.0, lambda role, _: 2 * (role == "fixes"))
    assert fusion.status()["sensors"]["gnss"]["left_out"] == {}
    assert errors_of(states, car.position, 15)[1].mean() < 5


@pytest.mark.slow
@pytest.mark.parametrize("speed", [0, 25])
def test_wheels_that_lock_or_spin_are_not_followed(speed):
    car = Car(2)
    drive = car.drive(40, imu_rate=25)
    drive.odometry[500:600, 1] = speed
    fusion = live()
    errors, squares = errors_of(drive.states(fusion, 1.0), car.position, 20)
    assert rms(errors) < 0.7
    assert squares.mean() < 5
    assert fusion.status()["sensors"]["gnss"]["false"] == 0


@pytest.mark.slow
def test_a_gyroscope_whose_scale_is_off_does_not_cost_true_fixes():
    car = Car(3)
    drive = car.drive(120, imu_rate=25)
    drive.imu[:, 4:] *= 1.04
    fusion = live(antenna=[0, 0, 0])
    errors, _ = errors_of(drive.states(fusion, 1.0), car.position, 20)
    assert rms(errors) < 1
    assert fusion.status()["sensors"]["gnss"]["false"] <= 2


@pytest.mark.slow
def test_without_an_imu_the_noise_of_fixes_is_not_taken_for_a_delay():
    """At a steady speed nothing shows one, and each 0.1 s of it would move the state by 3 m."""
    rng = np.random.default_rng(0)
    fusion = ft.Fusion(lag_seconds=2)
    for second in range(300):
        times = second + np.arange(10) / 10
        fusion.add_odometry(times, velocity=np.tile([30, 0, 0], (10, 1)), yaw_rate=0 * times)
        fusion.add_positions(second + 0.31, rng.normal([30 * (second + 0.31), 0, 0], 1), sigma=1)
        state = fusion.state()
    assert abs(fusion.status()["estimated"]["fix_delay"]["value"]) < 0.08
    assert np.linalg.norm(state.pose.translation - [30 * state.time, 0, 0]) < 4


def test_untidy_measurements_are_counted_and_long_gaps_start_anew():
    car = Car(7)
    drive = car.drive(90, imu_rate=25)
    drive = Drive(*(own[abs(own[:, 0] - EPOCH - 46) > 34] for own in drive.tables()))
    drive.imu[100, 2] = np.nan
    drive.imu = np.delete(drive.imu, np.s_[200:225], axis=0)
    drive.fixes[6:10, 4] = 0
    fusion = live()
    assert fusion.state() is None
    states = []
    for number, part in enumerate(drive.arrivals(1.0)):
        if number == 6:
            part.imu[-1, 0] += 1e4
            part.fixes[0, 0] -= 5
            part.odometry[[0, 1], 0] = part.odometry[2, 0], EPOCH + 1e4
        states.append(part.add_to(fusion).state())
    assert states[12] is None
    for some, since in ((states[3:12], 7), (states[-3:], 0)):
        assert rms(errors_of(some, car.position, since)[0]) < 1.5
    status = fusion.status()
    assert {role: own["left_out"] for role, own in status["sensors"].items()} == {
        "imu": {"not finite or out of range": 1, "stray stamp": 1},
        "gnss": {"too late": 1},
        "odometry": {"repeated stamp": 1, "ahead of the IMU": 1},
    }
    assert status["notes"] == ["gnss: 4 fixes state no covariance, and were given 1 m."]
    Drive(drive.imu[:10]).add_to(fusion)
    with pytest.raises(ft.InvalidValueError, match="imu: the stamps go back from 1700000089"):
        fusion.state()


@pytest.mark.slow
def test_fixes_that_keep_disagreeing_are_refused_and_counted_once():
    drive = Car(9).drive(45, imu_rate=20)
    drive.fixes = drive.fixes[::2]
    drive.fixes[:, 1:3] = drive.fixes[:, [2, 1]]
    fusion = live(rate=2)
    with pytest.raises(ft.InvalidValueError, match="fixes disagree with the other sensors"):
        drive.states(fusion, 2.0)
    fixes = fusion.status()["sensors"]["gnss"]
    assert 0 < fixes["false"] <= fixes["received"]


def test_refusals():
    with pytest.raises(ft.InvalidValueError, match="lag_seconds must be from 1 to 30"):
        live(lag_seconds=0)
    with pytest.raises(ft.InvalidValueError, match="needs a live fusion"):
        ft.Fusion().state()
    with pytest.raises(ft.InvalidValueError, match="forgets its past"):
        live().solve()
    drive = Car(8).drive(4)
    drive.imu[:, 1:4] /= 9.81
    fusion = drive.add_to(live())
    with pytest.raises(ft.InvalidValueError, match="either GNSS fixes or positions"):
        fusion.add_positions(EPOCH, [0, 0, 0], sigma=1)
    with pytest.raises(ft.InvalidValueError, match="must be in m/s"):
        fusion.state()


MID_DRIVE = """
from factree.runtime import machine_code
from tests.fusion.test_live import Car, falsify, live

fusions = [live() for _ in range(4)]
loaded = set(machine_code._addresses)
for seed, absent in enumerate(["transforms", "imu", "odometry", "fixes"]):
    car = Car(seed)
    drive = car.drive(40)
    falsify(car.rng, drive.fixes)
    setattr(drive, absent, None)
    assert drive.states(fusions[seed], 0.9)
print(*set(machine_code._addresses) - loaded, end="")
"""


@pytest.mark.slow
def test_nothing_is_compiled_or_loaded_in_mid_drive():
    command = sys.executable, "-c", MID_DRIVE
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
