"""`Fusion` against drives whose truth is known."""

import json

import numpy as np
import pytest

import factree as ft

pytest.importorskip("rosbags")
pymap3d = pytest.importorskip("pymap3d")

from tests.fusion.drives import EPOCH, ORIGIN, Car, falsify, rms, slope  # noqa: E402


def assert_near(path, name, truth):
    estimate = path.report["estimated"][name]
    assert abs(estimate["value"] - truth) < 4 * estimate["sigma"] < 0.08


@pytest.mark.parametrize(
    "seed", [2, *(pytest.param(s, marks=pytest.mark.slow) for s in range(3, 9))]
)
@pytest.mark.parametrize("absent", [None, "imu", "odometry"])
def test_any_mounting_and_heading_with_false_fixes(seed, absent):
    car = Car(seed)
    drive = car.drive(scale=1.06, delay=0.15, gyroscope_bias=0.03)
    false = falsify(car.rng, drive.fixes)
    if absent:
        setattr(drive, absent, None)
    path = drive.fusion().solve()
    assert path.converged
    # A fix is 0.52 m off, and 1 m late. The antenna's unknown offset adds to the path's error.
    antenna = path.report["estimated"]["antenna"]
    assert (np.abs(antenna["value"]) < 3.5 * np.array(antenna["sigma"])).all()
    assert car.error(path) < 0.25 + np.linalg.norm(antenna["value"])
    assert path.report["sensors"]["gnss"]["rejected"] == drive.fixes[false, 0].tolist()
    assert_near(path, "fix_delay", 0.15)
    truth = car.attitude(path.times - EPOCH)
    if absent == "odometry":
        truth = truth * car.mounting
    else:
        assert_near(path, "wheel_scale", 1.06)
    turns = (path.poses.rotation.to_scipy() * truth.inv()).as_rotvec()
    assert rms(turns) < (0.1 if absent == "imu" else 0.04)


def test_known_mountings_give_the_vehicles_path_and_an_honest_covariance():
    car = Car(3, imu_place=(1.5, -0.5, 0.8), antenna=(-1, 0.4, 2))
    mounting = ft.SE3.from_parts(
        translation=car.imu_place, rotation=ft.SO3.from_scipy(car.mounting)
    )
    drive = car.drive(sigma=0.1)
    path = drive.fusion(imu_mounting=mounting, antenna=mounting.inverse() @ car.antenna).solve()
    times = path.times - EPOCH
    errors = path.poses.translation - car.position(times)
    assert rms(errors) < 0.12
    assert rms(path.velocities - slope(car.position, times)) < 0.1
    squares = np.einsum("ni,nij,nj->n", errors, np.linalg.inv(path.covariances[:, :3, :3]), errors)
    assert 0.3 < squares.mean() < 6


@pytest.mark.parametrize("has_imu", [True, False])
def test_without_fixes_the_path_begins_at_the_origin_along_x(has_imu):
    car = Car(4, hills=0)
    drive = car.drive(30, gyroscope_bias=0.02)
    drive.fixes = None
    drive.imu = drive.imu if has_imu else None
    path = drive.fusion().solve()
    times = path.times - EPOCH
    truth = car.attitude(times[:1]).inv().apply(car.position(times) - car.position(times[:1]))
    assert rms((path.poses.translation - truth)[:, :2]) < 1.5  # over 190 m
    with pytest.raises(ft.InvalidValueError, match="no place on the Earth"):
        path.geodetic()


def test_a_run_of_false_fixes_is_rejected():
    car = Car(5)
    drive = car.drive()
    drive.fixes[50:66, 1:3] += 20
    path = drive.fusion().solve()
    assert path.report["sensors"]["gnss"]["rejected"] == drive.fixes[50:66, 0].tolist()
    assert car.error(path) < 0.4


def test_far_fixes_from_a_cold_start_are_rejected():
    car = Car(1)
    drive = car.drive()
    false = [0, 1, 2, 3, 4, len(drive.fixes) - 1]
    drive.fixes[false, 1] += 5e4
    path = drive.fusion().solve()
    assert path.report["sensors"]["gnss"]["rejected"] == drive.fixes[false, 0].tolist()
    assert car.error(path) < 0.4


def test_an_imu_worse_than_it_looks_does_not_cost_true_fixes():
    car = Car(6)
    drive = car.drive(sigma=0.05)
    drive.odometry = None
    drive.imu[:, 1:4] += 0.3 * np.sin(0.5 * drive.imu[:, :1] + [0, 1, 2])
    path = drive.fusion(antenna=[0, 0, 0]).solve()
    assert len(path.report["sensors"]["gnss"]["rejected"]) <= 2
    assert car.error(path) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "absent"), [(18, None), (-3, "odometry"), (2, "imu")])
def test_fixes_on_a_clock_that_is_seconds_off(offset, absent):
    car = Car(1)
    drive = car.drive(100, imu_rate=25, delay=offset)
    drive.fixes[100, 1] += 40
    if absent:
        setattr(drive, absent, None)
    path = drive.fusion(antenna=[0, 0, 0], rate=5).solve()
    assert_near(path, "fix_delay", offset)
    assert path.report["sensors"]["gnss"]["rejected"] == pytest.approx(
        drive.fixes[[100], 0], abs=1e-5, rel=0
    )
    assert car.error(path) < 0.4


def test_the_noise_of_fixes_is_not_taken_for_a_delay():
    """At a steady speed nothing shows one, and each 0.1 s of it would move the path by 3 m."""
    rng = np.random.default_rng(0)
    times = np.arange(0, 600, 0.1)
    stamps = np.arange(0.31, 599)
    fusion = ft.Fusion()
    fusion.add_odometry(times, velocity=np.tile([30, 0, 0], (len(times), 1)), yaw_rate=0 * times)
    fusion.add_positions(stamps, rng.normal(np.outer(stamps, [30, 0, 0]), 1), sigma=1)
    path = fusion.solve()
    assert abs(path.report["estimated"]["fix_delay"]["value"]) < 0.04
    assert rms(path.poses.translation - np.outer(path.times, [30, 0, 0])) < 1.6


@pytest.mark.slow
@pytest.mark.parametrize("speed", [0, 25])
def test_wheels_that_fall_silent_or_spin_do_not_outvote_the_fixes(speed):
    car = Car(2)
    drive = car.drive(imu_rate=25)
    drive.odometry[500:700, 1] = speed
    path = drive.fusion(antenna=[0, 0, 0]).solve()
    sensors = path.report["sensors"]
    assert sensors["gnss"]["rejected"] == []
    assert 200 <= sensors["odometry"]["left_out"]["contradicted by the IMU and the fixes"] < 260
    assert car.error(path) < 0.25


def test_wheels_that_read_far_too_fast_do_not_turn_the_vehicle_around():
    car = Car(3)
    path = car.drive(30, scale=1 / 3.6).fusion().solve()
    assert_near(path, "wheel_scale", 1 / 3.6)
    truth = car.attitude(path.times - EPOCH)
    assert rms((path.poses.rotation.to_scipy() * truth.inv()).as_rotvec()) < 0.2


def test_the_heading_is_known_on_a_straight_road_whatever_the_imus_is():
    """The errors of the IMU's heading and of its estimated mounting cancel in the vehicle's."""
    rng = np.random.default_rng(0)
    times = np.arange(0, 30, 0.04)
    fusion = ft.Fusion()
    fusion.add_imu(
        times,
        accelerometer=rng.normal([0, 0, 9.81], 0.02, (750, 3)),
        gyroscope=rng.normal(0, 0.002, (750, 3)),
    )
    fusion.add_odometry(times, velocity=np.tile([10, 0, 0], (750, 1)), yaw_rate=0 * times)
    fusion.add_positions(times[::25], rng.normal(np.outer(times[::25], [0, 10, 0]), 0.3), sigma=0.3)
    path = fusion.solve()
    sigmas = np.sqrt(path.covariances[:, 5, 5])
    assert (abs(path.poses.rotation.to_rpy()[:, 2] - np.pi / 2) < 4 * sigmas).all()
    assert sigmas.max() < 0.02


def test_untidy_measurements_are_counted():
    car = Car(7)
    drive = car.drive()
    drive.imu[100, 2] = np.nan
    drive.imu[2000:2050, 1:] = drive.imu[2000, 1:]
    drive.imu = np.vstack([drive.imu[:1000], drive.imu[1100:], drive.imu[5:8]])
    car.rng.shuffle(drive.imu)
    drive.fixes[3, 1:4] = np.nan
    drive.fixes[4:6, 4] = 1e6
    drive.fixes[6:10, 4] = 0
    drive.fixes[-1, 0] += 100
    drive.odometry = np.delete(drive.odometry, np.s_[200:300], axis=0)
    path = drive.fusion().solve()
    sensors = path.report["sensors"]
    assert sensors["imu"]["left_out"] == {
        "not finite or out of range": 1,
        "repeated stamp": 3,
        "held or interpolated": 48,
    }
    assert sensors["gnss"]["left_out"] == {
        "no fix": 1,
        "variance of 1e6 or more": 2,
        "outside the IMU's time": 1,
    }
    assert [sensors[role]["gaps"] for role in ("imu", "odometry")] == [2, 1]
    assert "4 fixes state no covariance" in path.report["notes"][0]
    assert car.error(path) < 0.4


def test_standing_still_gives_a_point_with_an_unknown_heading():
    rng = np.random.default_rng(0)
    times = np.arange(0, 20, 0.02)
    fusion = ft.Fusion()
    fusion.add_imu(
        times,
        accelerometer=rng.normal([9.81, 0, 0], 0.02, (1000, 3)),
        gyroscope=rng.normal(0, 0.002, (1000, 3)),
    )
    place = np.array([5e5, 4e6, 100])
    fusion.add_positions(times[::25], rng.normal(place, 0.5, (40, 3)), sigma=0.5)
    path = fusion.solve()
    assert path.converged
    assert rms(path.poses.translation - place) < 0.6
    assert path.covariances[0, 5, 5] > 0.3**2


def test_the_files_agree_whatever_the_origin(tmp_path):
    car = Car(8)
    drive = car.drive(20)
    fusion = ft.Fusion(origin=[-30, 140, 0])
    fusion.add_imu(drive.imu[:, 0], accelerometer=drive.imu[:, 1:4], gyroscope=drive.imu[:, 4:])
    for time, place in zip(drive.fixes[:, 0], drive.geodetic(), strict=True):
        fusion.add_gnss(time, place, sigma=0.3)
    path = fusion.solve()
    for name in ("a.tum", "a.csv", "a.geojson"):
        path.write(tmp_path / name)
    tum = np.loadtxt(tmp_path / "a.tum")
    table = np.genfromtxt(tmp_path / "a.csv", delimiter=",", names=True)
    line = json.loads((tmp_path / "a.geojson").read_text())["features"][0]["geometry"]
    truth = pymap3d.enu2geodetic(*car.position(tum[:, 0] - EPOCH).T, *ORIGIN)
    assert rms(tum[:, 1:4] - np.transpose(pymap3d.geodetic2enu(*truth, -30, 140, 0))) < 0.6
    np.testing.assert_allclose(table["latitude"], truth[0], atol=1e-5, rtol=0)
    np.testing.assert_allclose(np.array(line["coordinates"])[:, 0], truth[1], atol=1e-5, rtol=0)
    np.testing.assert_array_equal(table["cov_x_rz"], path.covariances[:, 0, 5])
    with pytest.raises(ft.FormatError, match="end the name in"):
        path.write(tmp_path / "a.kml")


def test_geojson_is_cut_at_the_antimeridian(tmp_path):
    car = Car(8)
    drive = car.drive(40)
    places = np.transpose(pymap3d.enu2geodetic(*drive.fixes[:, 1:4].T, -17, 180, 0))
    times = drive.fixes[:, 0]
    drive.fixes = None
    fusion = drive.fusion()
    fusion.add_gnss(times, places, sigma=0.3)
    path = fusion.solve()
    assert (
        rms(
            np.transpose(pymap3d.geodetic2enu(*path.geodetic().T, -17, 180, 0))
            - car.position(path.times - EPOCH)
        )
        < 0.6
    )
    path.write(tmp_path / "a.geojson")
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    lines = [np.array(feature["geometry"]["coordinates"]) for feature in features]
    assert len(lines) > 1
    assert sum(map(len, lines)) == len(path.times) + 2 * (len(lines) - 1)
    assert max(np.ptp(line[:, 0]) for line in lines) < 0.01
    assert [len(feature["properties"]["times"]) for feature in features] == list(map(len, lines))
    np.testing.assert_array_equal(lines[0][-1] * [-1, 1, 1], lines[1][0])


def in_g(drive):
    drive.imu[:, 1:4] /= 9.81


def in_degrees(drive):
    drive.imu[:, 4:] = np.degrees(drive.imu[:, 4:])


def in_degrees_and_gentle(drive):
    drive.imu[:, 4:] *= 20


def with_north_before_east(drive):
    drive.fixes[:, 1:3] = drive.fixes[:, [2, 1]]


def with_a_long_gap(drive):
    drive.imu[300:, 0] += 1000


def on_two_clocks(drive):
    drive.fixes[:, 0] -= EPOCH


def imu_alone(drive):
    drive.fixes = drive.odometry = None


def fixes_alone(drive):
    drive.imu = drive.odometry = None


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (in_g, "must be in m/s"),
        (in_degrees, "rad/s"),
        (in_degrees_and_gentle, "times the rate of turn of odometry"),
        pytest.param(with_north_before_east, "fixes disagree", marks=pytest.mark.slow),
        (with_a_long_gap, "imu: there is a gap of 1000.02 s after 1700000005.980 s"),
        (on_two_clocks, "one clock"),
        (imu_alone, "determines no path"),
        (fixes_alone, "nothing to fuse"),
    ],
)
def test_refusals(spoil, complaint):
    drive = Car(9).drive(40)
    spoil(drive)
    with pytest.raises(ft.InvalidValueError, match=complaint):
        drive.fusion().solve()


def test_bad_arguments():
    with pytest.raises(ft.InvalidValueError, match="latitude"):
        ft.Fusion(origin=[151, -33, 0])
    with pytest.raises(ft.InvalidValueError, match="rate"):
        ft.Fusion(rate=0)
    with pytest.raises(ft.ShapeError, match=r"gyroscope must have shape \(2, 3\)"):
        ft.Fusion().add_imu([0, 1], accelerometer=np.ones((2, 3)), gyroscope=[0, 0, 0])
    with pytest.raises(ft.FactreeError, match="negative"):
        ft.Fusion().add_gnss(0, [1, 2, 3], sigma=-1)
