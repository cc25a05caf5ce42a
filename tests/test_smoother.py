"""The smoother against the batch solver and the textbook filters."""

import itertools
import json
import os
import pickle
import signal
import sys
import threading

import numpy as np
import pytest
from oracles import UNIT, Loop, data_file

import factree as ft
from factree.incremental.replay import Replay, moments

x, point = ft.Variables("x", ft.SE2), ft.Variables("point", ft.Vec2)
state, s = ft.Variables("state", ft.Vec3), ft.Variables("s", ft.Scalar)
STEP, ODOMETRY = ft.SE2.from_xytheta([1, 0, 0.2]), ft.Noise.sigma([0.1, 0.1, 0.05])
EXACT = {"relinearize_threshold": 0, "propagate_threshold": 0, "max_iterations": 100}
SOLVERS = ["cholesky", "qr"]


def close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def drive(smoother, first, end, **stamp):
    for k in range(first, end):
        smoother.set(x[k], smoother[x[k - 1]] @ STEP if k else ft.SE2.identity(), **stamp)
        smoother.add(
            ft.between(x[k - 1], x[k], STEP, noise=ODOMETRY)
            if k
            else ft.prior(x[0], [0, 0, 0], noise=ODOMETRY)
        )
        if k > 3 and k % 3 == 0:
            smoother.add(
                ft.between(x[k - 3], x[k], [2.9, 0.6, 0.5], noise=ODOMETRY, loss=ft.Huber(2))
            )
        smoother.update()
    return smoother


class Twins:
    """The same random edits on a smoother and on a graph, of poses or of vectors."""

    def __init__(self, seed, family, **options):
        self.rng, self.family, self.count = np.random.default_rng(seed), family, 1
        self.smoother, self.graph, self.extras = ft.Smoother(**EXACT, **options), ft.Graph(), []
        self.truth, self.fixed = [self.random(1)], set()
        self.both("set", family[0], self.truth[0])
        self.both("add", ft.prior(family[0], self.truth[0], noise=ODOMETRY))
        self.smoother.update()

    def random(self, size):
        numbers = self.rng.normal(0, size, 3)
        return ft.SE2.exp(numbers) if self.family is x else numbers

    def both(self, verb, *args):
        return [getattr(target, verb)(*args) for target in (self.smoother, self.graph)]

    def measure(self, a, b):
        a_true, b_true, error = self.truth[a], self.truth[b], self.random(0.02)
        seen = a_true.inverse() @ b_true @ error if self.family is x else b_true - a_true + error
        return ft.between(self.family[a], self.family[b], seen, noise=ODOMETRY)

    def edit(self, verbs):
        smoother, family, verb = self.smoother, self.family, self.rng.choice(verbs)
        a, b = map(int, self.rng.choice(smoother.keys(family).ids, 2))
        if verb == "extend":
            self.truth.append(self.random(1))
            self.both("set", family[self.count], self.truth[-1])
            self.both("add", self.measure(a, self.count))
            self.count += 1
        elif verb == "close":
            self.extras.append((a, b, self.both("add", self.measure(a, b))))
        elif verb in ("remove", "replace") and self.extras:
            a, b, handles = self.extras.pop(self.rng.integers(len(self.extras)))
            arguments = [self.measure(a, b)] if verb == "replace" else []
            for target, handle in zip((smoother, self.graph), handles, strict=True):
                getattr(target, verb)(handle, *arguments)
        elif verb in ("fix", "hold"):
            self.both("set", family[a], self.truth[a])
            self.both("fix", family[a], None if verb == "fix" else [b % 3])
        elif verb == "free":
            self.both("free", family[a])
        elif verb == "marginalize" and smoother.variable_count > 2:
            smoother.marginalize(family[a])
            self.extras = [extra for extra in self.extras if a not in extra[:2]]
            return False
        return True


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {"linear_solver": solver}) for family in (x, state) for solver in SOLVERS]
    + [(x, {"method": "dog-leg"})],
)
def test_random_edits_match_the_batch_solve(seed, family, options):
    twins = Twins(seed, family, **options)
    verbs = ["extend"] * 4 + ["close"] * 3 + ["remove", "replace", "fix", "hold", "free"]
    verbs += ["marginalize"] * (family is state)  # which is exact only in a linear problem
    smoother = twins.smoother
    for step in range(60):
        if step % 7 == 6:
            smoother.set(family[900:902], twins.random(1))
            smoother.remove(twins.extras[0][2][0]) if twins.extras else None
            smoother.add(
                ft.between(family[900], family[901 + step % 2], twins.random(1), noise=UNIT)
            )
            with pytest.raises((ft.UnderconstrainedError, ft.UnknownVariableError)):
                smoother.update()
        _ = twins.edit(verbs) and twins.edit(verbs)
        smoother.update()
        solution, keys = ft.solve(twins.graph, tolerance=1e-18), smoother.keys(family)
        close(
            solution[keys].local(smoother[keys])
            if family is x
            else solution[keys] - smoother[keys],
            0,
            1e-7,
        )
        assert smoother.cost == pytest.approx(solution.cost, abs=1e-8)
        if step % 5 == 0:
            close(
                smoother.joint_covariance(keys[::-2]), solution.joint_covariance(keys[::-2]), 1e-7
            )
            assert ft.solve(smoother.graph()).cost == pytest.approx(solution.cost, abs=1e-7)
            smoother = twins.smoother = pickle.loads(pickle.dumps(smoother))


@pytest.mark.parametrize("solver", SOLVERS)
def test_linear_problems_give_the_kalman_filter_and_smoother(solver):
    rng = np.random.default_rng(0)
    move, look, readings = (
        np.eye(3) + rng.normal(0, 0.2, (3, 3)),
        rng.normal(size=(2, 3)),
        rng.normal(size=(30, 2)),
    )
    drift, blur = np.diag([0.1, 0.2, 0.3]) + 0.02, np.diag([0.5, 0.7])
    smoothers = [
        ft.Smoother(lag_steps=lag, linear_solver=solver, propagate_threshold=0)
        for lag in (1, 4, None)
    ]
    mean, spread, predicted, filtered = np.zeros(3), np.eye(3), [], []
    for k, reading in enumerate(readings):
        if k:
            mean, spread = move @ mean, move @ spread @ move.T + drift
        predicted.append((mean, spread))
        gain = spread @ look.T @ np.linalg.inv(look @ spread @ look.T + blur)
        mean, spread = mean + gain @ (reading - look @ mean), spread - gain @ look @ spread
        filtered.append((mean, spread))
        for smoother in smoothers:
            smoother.set(state[k], rng.normal(size=3))
            blocks = {state[k]: np.eye(3)} | ({state[k - 1]: -move} if k else {})
            smoother.add(
                ft.linear_factor(
                    blocks, np.zeros(3), noise=ft.Noise.covariance(drift) if k else UNIT
                )
            )
            smoother.add(
                ft.linear_factor({state[k]: look}, reading, noise=ft.Noise.covariance(blur))
            )
            smoother.update()
            close(smoother[state[k]], mean)
            close(smoother.covariance(state[k]), spread)
    assert [smoother.variable_count for smoother in smoothers] == [1, 4, 30]
    for k in range(28, -1, -1):
        gain = filtered[k][1] @ move.T @ np.linalg.inv(predicted[k + 1][1])
        mean = filtered[k][0] + gain @ (mean - predicted[k + 1][0])
        spread = filtered[k][1] + gain @ (spread - predicted[k + 1][1]) @ gain.T
        for smoother in smoothers[1 if k > 25 else 2 :]:
            close(smoother[state[k]], mean)
            close(smoother.covariance(state[k]), spread)


def test_a_lag_of_one_is_the_extended_kalman_filter():
    """But for one gain: a state's own measurement is linearised again before the state leaves."""
    smoother, mean, spread = ft.Smoother(lag_steps=1, max_iterations=1), 1.0, 1.0
    motion, sensor = ft.factor(lambda a, b: b - np.sin(a) - 0.5), ft.factor(lambda a: a * a - 2)
    smoother.set(s[0], mean)
    smoother.add(ft.prior(s[0], mean, noise=UNIT))
    smoother.update()

    def corrected(mean, spread, at):
        gain = spread * 2 * at / (4 * at**2 * spread + 1)
        return mean + gain * (2 - at**2 - 2 * at * (mean - at)), (1 - gain * 2 * at) * spread

    at = mean
    for k in range(1, 10):
        guess = np.sin(at) + 0.5
        smoother.set(s[k], guess)
        smoother.add(motion(s[k - 1], s[k], noise=UNIT))
        smoother.add(sensor(s[k], noise=UNIT))
        smoother.update()
        predicted = guess + np.cos(at) * (mean - at), np.cos(at) ** 2 * spread + 1
        at, variance = corrected(*predicted, guess)
        close([smoother[s[k]], smoother.covariance(s[k]).item()], [at, variance])
        mean, spread = corrected(*predicted, at)


def test_a_window_in_seconds_with_a_permanent_bias_and_late_measurements():
    smoother, graph, bias = (
        ft.Smoother(lag_seconds=0.3, propagate_threshold=0),
        ft.Graph(),
        ft.Variables("bias", ft.Scalar)[0],
    )
    with pytest.raises(ft.InvalidValueError, match="time="):
        smoother.set(bias, 0.0)
    smoother.set(bias, 0.0, permanent=True)
    for k in range(200):
        smoother.set(s[k], 0.0, time=0.1 * k)
        factors = [
            ft.prior(s[k], np.sin(k), noise=UNIT),
            ft.between(bias, s[max(k - 2, 0)], 1.0, noise=UNIT),
        ]
        for each in factors:
            smoother.add(each)
            graph.add(each)
        report = smoother.update()
        assert report.marginalized == ([s[[k - 4]]] if k > 3 else [])
    close(smoother[bias], ft.solve(graph)[bias])
    assert smoother.graph().factor_count < 10  # the priors on the bias have merged
    smoother.keep(s[196], time=50.0)
    assert smoother.update().marginalized == [s[197:200]]


def test_marginalised_poses_leave_a_prior_that_follows_the_map():
    full, lagged = drive(ft.Smoother(), 0, 40), drive(ft.Smoother(lag_steps=6), 0, 40)
    for smoother in (full, lagged):
        smoother.add(ft.position(x[39], full[x[38]].translation, noise=ft.Noise.sigma(0.5)))
    for smoother in (lagged, full) * 3:
        smoother.update()
    close(lagged[x[34:40]].local(full[x[34:40]]), 0, 0.01)
    close(lagged.covariance(x[39]), full.covariance(x[39]), 0.02)


def test_slots_and_arenas_are_used_again():
    smoother = drive(ft.Smoother(lag_steps=8), 0, 300)
    store = smoother.engine.store
    before = len(store.blocks), len(store.factors), len(store.cliques), len(store.reals)
    drive(smoother, 300, 3000)
    assert (len(store.blocks), len(store.factors), len(store.cliques), len(store.reals)) == before


def test_an_anchor_that_fades_into_rounding_does_not_stop_the_run():
    smoother, line = ft.Smoother(lag_steps=3), ft.SE2.from_xytheta([1000, 0, 0])
    smoother.set(x[0], [0, 0, 0])
    smoother.fix(x[0])
    for k in range(1, 1500):
        smoother.set(x[k], smoother[x[k - 1]] @ line)
        smoother.add(ft.between(x[k - 1], x[k], line, noise=ft.Noise.sigma([0.01, 0.01, 1])))
        smoother.update()
    close(smoother[x[1499]].params, [1_499_000, 0, 0], 1e-3)
    with pytest.raises(ft.UnderconstrainedError, match="rounding"):
        smoother.covariance(x[1499])


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_beacon_waits_until_it_is_determined(solver):
    smoother, beacon = drive(ft.Smoother(linear_solver=solver), 0, 3), np.array([1.0, 4.0])
    poses = smoother[x[0:3]]
    smoother.set(point[0], [1.5, 3.0])
    smoother.set(point[1], [7.0, 7.0])
    for k in range(2):
        smoother.add(
            ft.range(
                x[2 * k], point[0], np.linalg.norm(beacon - poses[2 * k].translation), noise=UNIT
            )
        )
        smoother.update()
        assert smoother.is_determined(point[0:2]).tolist() == [k == 1, False]
        if k == 0:
            assert smoother[point[0]].tolist() == [1.5, 3.0]
            close(smoother[x[0:3]].local(poses), 0)
            close(smoother.covariance(x[0]), np.diag([0.01, 0.01, 0.0025]))
            with pytest.raises(ft.UnderconstrainedError, match=r"point\[0\] is not determined"):
                smoother.covariance(point[0])
    smoother.update()
    close(smoother[point[0]], beacon, 1e-3)


@ft.factor
def root(pose: ft.SE2, limit: ft.Scalar):
    return np.sqrt(limit - pose.x)


def _floating_pair(smoother):
    smoother.set(x[70:72], ft.SE2.identity())
    smoother.add(ft.between(x[70], x[71], STEP, noise=UNIT))


@pytest.mark.parametrize("lag", [None, 6])
@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (
            lambda live: live.add(root(x[19], -99.0, noise=UNIT)),
            ft.NumericalError,
            r"root factor.*x\[19\]",
        ),
        (
            lambda live: live.add(ft.between(x[19], x[99], STEP, noise=UNIT)),
            ft.UnknownVariableError,
            r"x\[99\]",
        ),
        (lambda live: live.fix(x[99]), ft.UnknownVariableError, r"x\[99\]"),
        (
            lambda live: live.add(ft.prior(x[19], [1e150, 0, 0], noise=ft.Noise.sigma(1e-9))),
            ft.NumericalError,
            r"x\[19\]",
        ),
        (_floating_pair, ft.UnderconstrainedError, r"x\[70\.\.71\] can move together"),
    ],
)
def test_a_failed_update_leaves_no_trace(lag, spoil, error, words):
    smoother, twin = (drive(ft.Smoother(lag_steps=lag), 0, 20) for _ in range(2))
    smoother.set(x[20], STEP)
    smoother.set(x[18], STEP)
    smoother.fix(x[17])
    dropped = smoother.add(ft.between(x[19], x[20], STEP, noise=UNIT))
    spoil(smoother)
    with pytest.raises(error, match=words):
        smoother.update()
    with pytest.raises(ft.HandleError, match="dropped"):
        smoother.remove(dropped)
    for end in (20, 40):
        first, second = (drive(each, 20, end) for each in (smoother, twin))
        assert np.array_equal(first[first.keys(x)].params, second[second.keys(x)].params)


def test_a_measurement_of_an_expired_variable_is_refused_by_name():
    smoother = drive(ft.Smoother(lag_steps=5), 0, 20)
    smoother.add(ft.between(x[2], x[19], STEP, noise=UNIT))
    with pytest.raises(ft.UnknownVariableError, match=r"x\[2\].*left the window"):
        smoother.update()
    assert drive(smoother, 20, 22).keys(x) == x[17:22]


def test_an_old_factor_that_turns_nan_does_not_block_new_ones():
    smoother = drive(ft.Smoother(), 0, 2)
    smoother.add(root(x[1], 1.001, noise=ft.Noise.sigma(1e-3)))
    smoother.update()
    assert drive(smoother, 2, 30).variable_count == 30


def test_ctrl_c_at_any_moment_leaves_all_or_nothing():
    graph, _ = ft.simulate_pose_graph(3000, window=None)
    pose, (a, b) = graph.variables["pose"], graph.keys_of(graph.factors[0])
    closures = ft.between(a, b, ft.solve(graph)[a].inverse() @ ft.solve(graph)[b], noise=ODOMETRY)
    smoother, interrupted = ft.Smoother(), 0
    smoother.set(pose[0], ft.SE2.identity())
    smoother.fix(pose[0])
    smoother.update()
    for delay in np.geomspace(1e-4, 1, 30):
        smoother.set(pose[1:3000], graph[pose[1:3000]])
        smoother.add(closures)
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            smoother.update()
            timer.join()
        except KeyboardInterrupt:
            smoother.discard()  # it may have come before the update began
            interrupted += 1
        if smoother.variable_count > 1:
            break
        assert (smoother.factor_count, smoother.cost) == (0, 0)
    smoother.update()
    assert interrupted > 1
    assert (smoother.variable_count, smoother.factor_count) == (3000, len(a))
    assert smoother.cost < 1e-3


def test_ctrl_c_at_every_call_of_an_update_that_grows_its_arrays():
    def staged():
        smoother = ft.Smoother()
        smoother.set(state[0], np.zeros(3))
        smoother.add(ft.prior(state[0], np.zeros(3), noise=UNIT))
        smoother.update()
        return stage(smoother)

    def stage(smoother):
        smoother.set(state[1:70], np.zeros(3))
        smoother.add(ft.between(state[0:69], state[1:70], np.ones(3), noise=UNIT))
        return smoother

    def interrupt(frame, event, _):
        if event == "call" and "factree" in frame.f_code.co_filename and next(calls) == chosen:
            raise KeyboardInterrupt

    staged().update()
    for chosen in itertools.count():
        smoother, calls = staged(), itertools.count()
        try:
            sys.setprofile(interrupt)
            smoother.update()
        except KeyboardInterrupt:
            smoother.discard()
        else:
            break
        finally:
            sys.setprofile(None)
        if smoother.variable_count == 1:
            assert (smoother.factor_count, smoother.cost) == (1, 0), chosen
            stage(smoother).update()
        close(smoother[state[69]], np.full(3, 69.0))
    assert chosen > 100


def test_mahalanobis_distances_are_the_rise_in_cost_of_a_linear_problem():
    smoother = ft.Smoother(propagate_threshold=0)
    smoother.set(state[0:5], np.zeros(3))
    smoother.add(ft.prior(state[0], np.ones(3), noise=UNIT))
    smoother.add(ft.between(state[0:4], state[1:5], np.ones(3), noise=ODOMETRY))
    smoother.update()
    candidates = ft.between(
        state[[0, 4, 2] * 30], state[[3, 1, 2] * 30], np.arange(3.0), noise=UNIT, loss=ft.Huber(1)
    )
    distances = smoother.mahalanobis(candidates)
    for k, (a, b) in enumerate([(0, 3), (4, 1), (2, 2)]):
        graph = smoother.graph()
        graph.add(ft.between(state[a], state[b], np.arange(3.0), noise=UNIT))
        close(distances[k::3], 2 * ft.solve(graph).cost)
    assert smoother.factor_count == 5


def test_covariances_in_the_world_frame_and_many_poses_at_once():
    loop, smoother = Loop(ft.SE3, 30), ft.Smoother(**EXACT)
    loop.graph.fix(loop.x[0])
    smoother.set(loop.all, loop.graph[loop.all])
    smoother.fix(loop.x[0])
    smoother.add(
        ft.between(loop.x[loop.a], loop.x[loop.b], loop.measured, noise=ft.Noise.sigma(loop.sigmas))
    )
    report = smoother.update()
    assert (report.reeliminated, report.relinearized) == ([loop.all], [loop.x[1:30]])
    close(
        smoother.covariance(loop.all, frame="world"),
        ft.solve(loop.graph).covariance(loop.all, frame="world"),
    )


def test_exploring_the_ring_touches_few_variables():
    scene = json.loads(data_file("scenes/ring.json").read_text())
    pose, mark, smoother = (
        ft.Variables("pose", ft.SE3),
        ft.Variables("mark", ft.Vec3),
        ft.Smoother(),
    )
    poses = ft.SE3.exp(np.outer(np.arange(60) * np.pi / 30, [0, 0, 0, 0, 0, 1])) @ ft.SE3.exp(
        [10, 0, 0, 0, 0, 0]
    )
    points, counts, rng = np.array(scene["points"]), [], np.random.default_rng(0)
    for k, seen in enumerate(scene["points_seen_from_pose"]):
        smoother.set(pose[k], poses[k])
        step = poses[k - 1].inverse() @ poses[k]
        smoother.add(
            ft.between(pose[k - 1], pose[k], step, noise=ft.Noise.sigma(0.05))
            if k
            else ft.prior(pose[0], poses[0], noise=ft.Noise.sigma(0.01))
        )
        new = [j for j in seen if mark[j] not in smoother]
        smoother.set(mark[new], points[new])
        rays = poses[k].inverse() @ points[seen] + rng.normal(0, 0.002, (len(seen), 3))
        smoother.add(ft.bearing(pose[k], mark[seen], rays, noise=ft.Noise.sigma(0.003)))
        counts.append(smoother.update().reeliminated_count)
    assert np.mean(counts[10:54]) < 25
    in_view = [len(seen) for seen in scene["points_seen_from_pose"]]
    assert max(np.subtract(counts, in_view)[10:54]) < 12  # whatever the size of the graph
    close(smoother[mark[0:120]], points, 0.2)


@pytest.mark.parametrize(
    "name",
    [
        "pose2/intel.g2o.gz",
        "pose2/intel_carlone.g2o",
        "pose2/MIT.g2o",
        "pose2/M3500c.g2o.gz",
        "pose2/kitti_00.g2o.gz",
        "pose3/parking-garage.g2o.gz",
        "landmarks/victoriaPark_reduced_1k.g2o",
        "dialects/hdl_graph_slam_gnss.g2o",
    ],
)
def test_real_graphs_end_at_the_batch_optimum(name):
    graph, player = ft.read(data_file(name)), Replay(ft.Smoother())
    for moment in moments(graph):
        player.play(moment)
    for _ in range(3):
        player.smoother.update()
    assert player.smoother.factor_count == graph.factor_count
    assert player.smoother.cost == pytest.approx(ft.solve(graph).cost, rel=0.01)


def test_growing_fill_brings_a_full_reordering():
    smoother, reports, chain = ft.Smoother(), [], 3000
    smoother.set(state[0:chain], np.zeros((chain, 3)))
    smoother.add(ft.prior(state[0], np.zeros(3), noise=UNIT))
    smoother.add(ft.between(state[0 : chain - 1], state[1:chain], np.zeros(3), noise=UNIT))
    smoother.update()
    for first, second in np.random.default_rng(0).permutation(chain)[:1200].reshape(60, 2, 10):
        smoother.add(ft.between(state[first], state[second], np.zeros(3), noise=UNIT))
        reports.append(smoother.update())
    full = [report.reeliminated_count for report in reports if report.reordered]
    assert 0 < len(full) < 10
    assert set(full) == {chain}


@pytest.mark.parametrize(
    "options",
    [
        {"lag_steps": 0},
        {"lag_seconds": -1},
        {"lag_steps": 2, "lag_seconds": 1},
        {"method": "lm"},
        {"relinearize_threshold": np.nan},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ft.InvalidValueError, match=next(iter(options))):
        ft.Smoother(**options)
