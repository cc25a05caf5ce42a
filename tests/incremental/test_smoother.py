"""The smoother against the batch solver and the textbook filters."""

import pickle

import numpy as np
import pytest

import factree as ft
from tests.support.driving import EXACT, ODOMETRY, SOLVERS, close, drive, point, s, state, x
from tests.support.oracles import UNIT, Loop


class Twins:
    """The same random edits on a smoother and on a graph, of poses or of vectors."""

    def __init__(self, seed, family, **options):
        self.rng = np.random.default_rng(seed)
        self.family = family
        self.count = 1
        self.smoother = ft.Smoother(**EXACT, **options)
        self.graph = ft.Graph()
        self.extras = []
        self.truth = [self.random(1)]
        self.fixed = set()
        self.both("set", family[0], self.truth[0])
        self.both("add", ft.prior(family[0], self.truth[0], noise=ODOMETRY))
        self.smoother.update()

    def random(self, size):
        numbers = self.rng.normal(0, size, 3)
        return ft.SE2.exp(numbers) if self.family is x else numbers

    def both(self, verb, *args):
        return [getattr(target, verb)(*args) for target in (self.smoother, self.graph)]

    def measure(self, a, b):
        a_true = self.truth[a]
        b_true = self.truth[b]
        error = self.random(0.02)
        seen = a_true.inverse() @ b_true @ error if self.family is x else b_true - a_true + error
        return ft.between(self.family[a], self.family[b], seen, noise=ODOMETRY)

    def edit(self, verbs):
        smoother = self.smoother
        family = self.family
        verb = self.rng.choice(verbs)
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
        solution = ft.solve(twins.graph, tolerance=1e-18)
        keys = smoother.keys(family)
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
    move = np.eye(3) + rng.normal(0, 0.2, (3, 3))
    look = rng.normal(size=(2, 3))
    readings = rng.normal(size=(30, 2))
    drift = np.diag([0.1, 0.2, 0.3]) + 0.02
    blur = np.diag([0.5, 0.7])
    smoothers = [
        ft.Smoother(lag_steps=lag, linear_solver=solver, propagate_threshold=0)
        for lag in (1, 4, None)
    ]
    mean = np.zeros(3)
    spread = np.eye(3)
    predicted = []
    filtered = []
    for k, reading in enumerate(readings):
        if k:
            mean = move @ mean
            spread = move @ spread @ move.T + drift
        predicted.append((mean, spread))
        gain = spread @ look.T @ np.linalg.inv(look @ spread @ look.T + blur)
        mean = mean + gain @ (reading - look @ mean)
        spread = spread - gain @ look @ spread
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
    smoother = ft.Smoother(lag_steps=1, max_iterations=1)
    mean = 1.0
    spread = 1.0
    motion = ft.factor(lambda a, b: b - np.sin(a) - 0.5)
    sensor = ft.factor(lambda a: a * a - 2)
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
    smoother = ft.Smoother(lag_seconds=0.3, propagate_threshold=0)
    graph = ft.Graph()
    bias = ft.Variables("bias", ft.Scalar)[0]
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
    full = drive(ft.Smoother(), 0, 40)
    lagged = drive(ft.Smoother(lag_steps=6), 0, 40)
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


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_beacon_waits_until_it_is_determined(solver):
    smoother = drive(ft.Smoother(linear_solver=solver), 0, 3)
    beacon = np.array([1.0, 4.0])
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
    loop = Loop(ft.SE3, 30)
    smoother = ft.Smoother(**EXACT)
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
