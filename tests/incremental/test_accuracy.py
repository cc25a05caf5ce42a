"""With default settings, live equals batch: far from the origin, in any unit, over long runs."""

import numpy as np
import pytest
from scipy.optimize import least_squares

import factree as ft
from examples import visual_inertial
from tests.differential.live_runs import KINDS, draw
from tests.support.consistency import Flight, fly_with_lag
from tests.support.driving import close, s, x

sigma = ft.Noise.sigma


@pytest.mark.parametrize("kind", KINDS)
def test_random_runs_match_their_oracles(kind):
    scores = {seed: draw(kind, seed) for seed in range(3 if "many" in kind else 12)}
    assert {seed: score for seed, score in scores.items() if not score.is_right} == {}


def test_thin_covariances_follow_a_pose_that_is_fixed_elsewhere():
    score = draw("planar odometry", 260)
    assert 0.999 < score.least_ratio <= score.greatest_ratio < 1.001


def test_a_weak_prior_beside_a_tight_factor_is_kept():
    smoother = ft.Smoother()
    smoother.set(s[0:2], [0.0, 1.0])
    smoother.add(ft.between(s[0], s[1], 1.0, noise=sigma(1e-8)))
    smoother.add(ft.prior(s[0], 100.0, noise=sigma(10.0)))
    smoother.update()
    close(smoother[s[0:2]], [100, 101], 1e-6)
    close(smoother.covariance(s[1]), [[100]], 1e-4)


def test_a_fading_anchor_keeps_its_propagated_covariance():
    smoother = ft.Smoother(lag_steps=3)
    line = ft.SE2.from_xytheta([1000, 0, 0])
    sigmas = np.array([0.01, 0.01, 1])
    transition = np.array([[1, 0, 0], [0, 1, 1000], [0, 0, 1]])
    covariance = np.zeros((3, 3))
    smoother.set(x[0], [0, 0, 0])
    smoother.fix(x[0])
    for k in range(1, 1500):
        smoother.set(x[k], smoother[x[k - 1]] @ line)
        smoother.add(ft.between(x[k - 1], x[k], line, noise=sigma(sigmas)))
        smoother.update()
        covariance = transition @ covariance @ transition.T + np.diag(sigmas**2)
    close(smoother[x[1499]].params, [1_499_000, 0, 0], 1e-3)
    np.testing.assert_allclose(smoother.covariance(x[1499]).diagonal(), covariance.diagonal(), 1e-4)


def test_a_distant_stereo_point_stays_in_front_of_the_camera():
    camera = ft.StereoCamera([500, 500, 320, 240, 0.12])
    point = ft.Variables("point", ft.Vec3)[0]
    pixels = np.array([[320.25, 319.75, 240]] + [[321.0, 319.0, 240]] * 3)

    def residuals(place, count):
        depths = place[2] - 0.3 * np.arange(count)[:, np.newaxis]
        seen = 500 * np.array([place[0], place[0] - 0.12, place[1]]) / depths + [320, 320, 240]
        return (seen - pixels[:count]).ravel()

    smoother = ft.Smoother()
    smoother.set(point, camera.unproject(pixels[0]))
    for k, pixel in enumerate(pixels):
        pose = ft.SE3.exp([0, 0, 0.3 * k, 0, 0, 0])
        smoother.add(ft.stereo_projection(pose, camera, point, pixel, noise=sigma(1.0)))
        smoother.update()
        right = least_squares(residuals, [0, 0, 30], args=[k + 1], xtol=1e-14, ftol=1e-14)
        assert smoother[point][2] == pytest.approx(right.x[2], rel=0.02)


def test_a_beacon_on_the_wrong_side_of_the_track_comes_back():
    beacon = ft.Variables("beacon", ft.Vec2)[0]
    smoother = ft.Smoother()
    smoother.set(beacon, [1.0, -7.0])
    for k, place in enumerate([(0, 0), (2, 0), (4, 1), (5, 3)]):
        smoother.set(x[k], [*place, 0])
        smoother.fix(x[k])
        distance = np.hypot(place[0] - 1, place[1] - 8)
        smoother.add(ft.range(x[k], beacon, distance, noise=sigma(0.05)))
        smoother.update()
    close(smoother[beacon], [1, 8], 0.01)


@pytest.mark.parametrize("seed", range(20))
def test_the_dog_leg_solves_a_linear_chain(seed):
    rng = np.random.default_rng(seed)
    steps = rng.normal(0, 3, 10)
    smoother = ft.Smoother(method="dog-leg")
    for k, step in enumerate(steps):
        smoother.set(s[k], rng.normal(0, 3))
        noise = sigma(0.1)
        smoother.add(
            ft.between(s[k - 1], s[k], step, noise=noise)
            if k
            else ft.prior(s[0], step, noise=noise)
        )
        smoother.update()
    close(smoother[s[0:10]], steps.cumsum(), 1e-6)


def test_a_new_guess_does_not_move_the_optimum():
    smoother = ft.Smoother(lag_steps=3)
    smoother.set(s[0], 0.0)
    smoother.add(ft.prior(s[0], 0.0, noise=sigma(0.1)))
    smoother.update()
    for k in range(1, 9):
        smoother.set(s[k], float(k))
        smoother.add(ft.between(s[k - 1], s[k], 1.0, noise=sigma(0.1)))
        if k == 3:
            smoother.set(s[1], 6.0)
        smoother.update()
    close(smoother[s[8]], 8)


@pytest.mark.parametrize("lag", [None, 2])
def test_poses_with_no_attitude_prior_wait_for_the_third_fix(lag):
    pose = ft.Variables("pose", ft.SE3)
    step = ft.SE3.exp([2, 0, 0, 0, 0, 0.4])
    truth = ft.SE3.identity()
    smoother = ft.Smoother(lag_steps=lag)
    determined = []
    for k in range(8):
        smoother.set(
            pose[k], smoother[pose[k - 1]] @ step if k else ft.SE3.exp([0, 0, 0, 0.2, 0, 0.2])
        )
        smoother.add(ft.position(pose[k], truth.translation, noise=sigma(0.01)))
        if k:
            smoother.add(ft.between(pose[k - 1], pose[k], step, noise=sigma(0.01)))
        smoother.update()
        determined.append(bool(smoother.is_determined(pose[k])))
        error = truth.local(smoother[pose[k]])
        truth = truth @ step
    assert determined == [False] * 2 + [True] * 6
    close(error, 0, 0.005)


@ft.factor
def scaled_step(a: ft.SE2, b: ft.SE2, measured: ft.Vec3, scale: ft.Scalar):
    step = a.inverse() @ b
    return np.array([step.x * scale, step.y, step.angle]) - measured


@pytest.mark.parametrize("lag", [None, 1])
@pytest.mark.parametrize("seed", range(6))
def test_an_unknown_wheel_scale_waits_and_then_follows_the_fixes(seed, lag):
    rng = np.random.default_rng(seed)
    sigmas = np.array([0.03, 0.02, 0.005])
    truth = ft.SE2.from_xytheta([0, 0, 2])
    smoother = ft.Smoother(lag_steps=lag)
    smoother.set(x[0], truth)
    smoother.set(s[0], 1.0, permanent=True)
    smoother.add(ft.prior(x[0], truth, noise=sigma(0.05)))
    for k in range(1, 60):
        truth = truth @ ft.SE2.from_xytheta([0.5, 0, 0.03])
        measured = rng.normal([0.55, 0, 0.03], sigmas)
        smoother.set(x[k], smoother[x[k - 1]] @ ft.SE2.from_xytheta(measured))
        smoother.add(scaled_step(x[k - 1], x[k], measured, s[0], noise=sigma(sigmas)))
        if k % 3 == 0:
            smoother.add(ft.position(x[k], rng.normal(truth.translation, 3), noise=sigma(3.0)))
        smoother.update()
        if k < 3:
            assert not smoother.is_determined(s[0])
            close(smoother[s[0]], 1)
    assert abs(smoother[s[0]] - 1.1) < 4 * smoother.covariance(s[0]).item() ** 0.5 < 0.5


@pytest.mark.parametrize("seed", [0, 5, 8, 13])
def test_bearings_alone_survive_a_short_lag(seed):
    rng = np.random.default_rng(seed)
    mark = ft.Variables("mark", ft.Vec2)[0:4]
    places = rng.uniform([-25, -10], [25, 40], (4, 2))
    sigmas = np.array([0.03, 0.02, 0.005])
    step = ft.SE2.from_xytheta([0.5, 0, 0.03])
    truth = ft.SE2.identity()
    smoother = ft.Smoother(lag_steps=1)
    smoother.set(x[0], truth)
    smoother.fix(x[0])
    smoother.set(mark, rng.normal(places, 2), permanent=True)
    for k in range(1, 150):
        truth = truth @ step
        measured = step.retract(rng.normal(0, sigmas))
        smoother.set(x[k], smoother[x[k - 1]] @ measured)
        smoother.add(ft.between(x[k - 1], x[k], measured, noise=sigma(sigmas)))
        seen = truth.inverse() @ places
        bearings = rng.normal(np.arctan2(seen[:, 1], seen[:, 0]), 0.01)
        smoother.add(ft.bearing(x[k], mark, bearings, noise=sigma(0.01)))
        smoother.update()
    close(smoother[mark], places, 2)
    assert len(smoother.keys(x)) == 1


@pytest.mark.parametrize("lag", [None, 10])
def test_a_shared_lever_arm_is_not_biased(lag):
    rng = np.random.default_rng(1)
    arm = ft.Variables("arm", ft.Vec2)[0]
    sigmas = np.array([0.03, 0.02, 0.005])
    truth = ft.SE2.identity()
    smoother = ft.Smoother(lag_steps=lag)
    graph = ft.Graph()
    smoother.set(arm, [0, 0], permanent=True)
    graph.set(arm, [1, 0.5])
    for each in (smoother, graph):
        each.set(x[0], truth)
        each.fix(x[0])
    for k in range(1, 1500):
        step = ft.SE2.from_xytheta([0.5, 0, 0.03 + 0.04 * np.sin(k / 9)])
        truth = truth @ step
        measured = step.retract(rng.normal(0, sigmas))
        fix = rng.normal(truth @ np.array([1, 0.5]), 0.1)
        smoother.set(x[k], smoother[x[k - 1]] @ measured)
        graph.set(x[k], truth)
        for each in (smoother, graph):
            each.add(ft.between(x[k - 1], x[k], measured, noise=sigma(sigmas)))
            each.add(ft.position_fix(x[k], fix, arm, noise=sigma(0.1)))
        smoother.update()
    solution = ft.solve(graph, linear_solver="qr")
    close((smoother[arm] - solution[arm]) / solution.covariance(arm).diagonal() ** 0.5, 0, 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_distant_stereo_points_invent_no_attitude(seed):
    rng = np.random.default_rng(seed)
    pose = ft.Variables("pose", ft.SE3)
    point = ft.Variables("point", ft.Vec3)
    camera = ft.StereoCamera([400, 400, 320, 240, 0.12])
    step = ft.SE3.exp([0, 0, 0.3, 0.005, 0.01, 0])
    truth = ft.SE3.identity()
    places = np.empty((0, 3))
    smoother = ft.Smoother(lag_steps=3)
    smoother.add(ft.prior(pose[0], truth, noise=sigma(0.01)))
    for k in range(100):
        smoother.set(pose[k], smoother[pose[k - 1]] @ step if k else truth)
        rays = rng.uniform([-0.5, -0.5, 1], [0.5, 0.5, 1], (3 if k else 15, 3))
        places = np.vstack([places, truth @ (rays * 10 ** rng.uniform(0.7, 2.2, (len(rays), 1)))])
        seen = np.arange(len(places))[-15:]
        pixels = rng.normal(camera.project(truth.inverse() @ places[seen]), 0.5)
        new = slice(-len(rays), None)
        smoother.set(point[seen[new]], smoother[pose[k]] @ camera.unproject(pixels[new]))
        smoother.keep(point[seen])
        smoother.add(ft.stereo_projection(pose[k], camera, point[seen], pixels, noise=sigma(0.5)))
        smoother.update()
        truth = truth @ step
    assert smoother.covariance(pose[99]).diagonal()[3:].min() > 0.01**2


@pytest.mark.parametrize("seed", [1, 3, 6])
def test_an_inertial_run_finds_gravity_before_anything_leaves(seed):
    flight = Flight(30.0, seed, "fixes")
    rng = np.random.default_rng(seed)
    flight.fixes = rng.normal(flight.fixes, 1.0)
    flight.fix_sigma = 1.0
    start = ft.position(visual_inertial.x[0], flight.guess[0].translation, noise=sigma(1.0))
    flight.priors = [start, flight.priors[-1]]  # and that on the bias
    assert fly_with_lag(flight, 3) < 45  # of 15 on average


def test_a_loose_fix_moves_a_tight_inertial_window_all_the_way():
    """Each of its many factors is then off by little, but all in one sense."""
    imu = ft.Imu(
        accelerometer_noise_density=1.3e-4,
        gyroscope_noise_density=2.6e-5,
        accelerometer_random_walk=1e-5,
        gyroscope_random_walk=1e-6,
        gravity=[0, 0, -9.81],
    )
    pose, velocity, bias = visual_inertial.x, visual_inertial.v, visual_inertial.b
    run = ft.simulate_imu(imu, 20.0)
    readings = {"accelerometer": run.accelerometer, "gyroscope": run.gyroscope}
    motions = imu.preintegrate(run.times, **readings, keyframes=run.times[::5])
    rng = np.random.default_rng(0)
    smoother = ft.Smoother(lag_steps=81)
    state = ft.SE3.exp([4.5, -3, 3, 0, 0, 0]) @ run.poses[0], run.velocities[0], np.zeros(6)
    sigmas = [6] * 3 + [0.02] * 3, 0.1, [0.02] * 3 + [0.001] * 3
    for family, value, own in zip((pose, velocity, bias), state, sigmas, strict=True):
        smoother.set(family[0], value)
        smoother.add(ft.prior(family[0], value, noise=sigma(own)))
    smoother.update()
    for k in range(1, len(motions) + 1):
        before = [family[k - 1] for family in (pose, velocity, bias)]
        estimates = [smoother[key] for key in before]
        state = *motions[k - 1].predict(*estimates), estimates[2]
        for family, value in zip((pose, velocity, bias), state, strict=True):
            smoother.set(family[k], value)
        smoother.add(motions[k - 1].factors(*before[:2], pose[k], velocity[k], before[2]))
        smoother.add(motions[k - 1].bias_walk(before[2], bias[k]))
        if k % 40 == 0:
            fix = rng.normal(run.poses[5 * k].translation, 3)
            smoother.add(ft.position(pose[k], fix, noise=sigma(3.0)))
        smoother.update()
        if k % 200 == 0:
            solution = ft.solve(smoother.graph(), linear_solver="qr", initialize=False)
            error = solution[pose[k]].local(smoother[pose[k]])
            close(error / smoother.covariance(pose[k]).diagonal() ** 0.5, 0, 0.5)
