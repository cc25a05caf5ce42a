"""Building, solving and querying. Sizes count poses, or a fit's data points."""

import functools
import itertools
from functools import partial

import numpy as np

import factree as ft
from benchmarks.features.inputs import POSES, gtsam_graph, pose_file
from benchmarks.features.job import Job

X = ft.Variables("x", ft.SE2)
MARK = ft.Variables("mark", ft.Vec2)
SIGMAS = [0.1, 0.1, 0.05]
NOISE = ft.Noise.sigma(SIGMAS)


def _rows(count):
    return np.random.default_rng(0).normal(size=(count, 3))


def add_singly(count):
    rows = _rows(count).tolist()

    def build():
        graph = ft.Graph()
        for k, row in enumerate(rows):
            graph.set(X[k], ft.SE2.from_xytheta(row))
            last = graph.add(ft.between(X[k], X[k + 1], ft.SE2.from_xytheta(row), noise=NOISE))
        graph.keys_of(last)  # so that storing the last few is timed too

    return build


def compose_singly(count):
    step = ft.SE2.from_xytheta([1.0, 0.0, 0.1])

    def build():
        graph = ft.Graph()
        pose = ft.SE2.identity()
        for k in range(1, count + 1):
            pose = pose @ step
            graph.set(X[k], pose)
            last = graph.add(ft.between(X[k - 1], X[k], step, noise=NOISE))
        graph.keys_of(last)

    return build


def gtsam_compose(count):
    import gtsam

    step = gtsam.Pose2(1.0, 0.0, 0.1)
    noise = gtsam.noiseModel.Diagonal.Sigmas(SIGMAS)

    def build():
        graph = gtsam.NonlinearFactorGraph()
        values = gtsam.Values()
        pose = gtsam.Pose2()
        for k in range(1, count + 1):
            pose = pose.compose(step)
            values.insert(k, pose)
            graph.add(gtsam.BetweenFactorPose2(k - 1, k, step, noise))

    return build


def add_in_bulk(count):
    rows = _rows(count)

    def build():
        graph = ft.Graph()
        graph.set(X[0:count], rows)
        graph.add(ft.between(X[0:count], X[1 : count + 1], rows, noise=NOISE))

    return build


def gtsam_add(count):
    import gtsam

    rows = _rows(count).tolist()
    noise = gtsam.noiseModel.Diagonal.Sigmas(SIGMAS)

    def build():
        graph = gtsam.NonlinearFactorGraph()
        values = gtsam.Values()
        for k, row in enumerate(rows):
            values.insert(k, gtsam.Pose2(*row))
            graph.add(gtsam.BetweenFactorPose2(k, k + 1, gtsam.Pose2(*row), noise))

    return build


@functools.cache
def _solved(poses):
    graph = ft.read(pose_file(poses))
    return graph, graph.variables["pose"], ft.solve(graph)


@functools.cache
def _gtsam_solved(poses):
    import gtsam

    graph, values = gtsam_graph(poses)
    return gtsam, graph, gtsam.GaussNewtonOptimizer(graph, values).optimize()


def read_values(poses):
    _, x, solution = _solved(poses)
    return lambda: solution[x[0:poses]].to_xytheta()


def gtsam_read_values(poses):
    gtsam, _, values = _gtsam_solved(poses)
    return partial(gtsam.utilities.extractPose2, values)


def _gtsam_solve(gtsam, graph, values):
    """Gauss-Newton, its quickest. Its default tolerance is looser than ours."""
    return lambda: gtsam.GaussNewtonOptimizer(graph, values).optimize()


_GUESSES = [0.5, 0.0, 0.2], [2.3, 0.1, -0.2], [4.1, 0.1, 0.1]
_EDGES = (0, 1, [2.0, 0.0, 0.0]), (1, 2, [2.0, 0.0, 0.0]), (0, 2, [3.9, 0.1, 0.02])


def _three_poses():
    graph = ft.Graph()
    graph.add(ft.prior(X[0], ft.SE2.identity(), noise=NOISE))
    for k, (guess, (a, b, step)) in enumerate(zip(_GUESSES, _EDGES, strict=True)):
        graph.set(X[k], ft.SE2.from_xytheta(guess))
        graph.add(ft.between(X[a], X[b], ft.SE2.from_xytheta(step), noise=NOISE))
    return graph


def _gtsam_three_poses(gtsam, noise):
    graph = gtsam.NonlinearFactorGraph()
    values = gtsam.Values()
    graph.add(gtsam.PriorFactorPose2(0, gtsam.Pose2(), noise))
    for k, (guess, (a, b, step)) in enumerate(zip(_GUESSES, _EDGES, strict=True)):
        values.insert(k, gtsam.Pose2(*guess))
        graph.add(gtsam.BetweenFactorPose2(a, b, gtsam.Pose2(*step), noise))
    return _gtsam_solve(gtsam, graph, values)


def gtsam_three_poses(_, *, anew):
    import gtsam

    build = partial(_gtsam_three_poses, gtsam, gtsam.noiseModel.Diagonal.Sigmas(SIGMAS))
    return (lambda: build()()) if anew else build()


def _survey(count):
    """A drive past one landmark for each ten poses: truth, guesses, and who sees what."""
    rng = np.random.default_rng(1)
    ids = np.arange(count)
    truth = ft.SE2.from_xytheta(np.column_stack([ids, 3 * np.sin(ids / 9), np.cos(ids / 9) / 3]))
    marks = np.column_stack([ids[::10] + 5.0, np.full(len(ids[::10]), 8.0)])
    seen = truth.inverse() @ marks[ids // 10] + rng.normal(0, 0.05, (count, 2))
    steps = (truth[:-1].inverse() @ truth[1:]).retract(rng.normal(0, 0.02, (count - 1, 3)))
    guess = truth.retract(rng.normal(0, 0.03, (count, 3)))
    return truth, marks, guess, steps, np.arctan2(*seen.T[::-1]), np.hypot(*seen.T)


def many_kinds(count):
    truth, marks, guess, steps, angles, reach = _survey(count)
    graph = ft.Graph()
    ids = np.arange(count)
    noise = ft.Noise.sigma(0.1)
    graph.set(X[ids], guess)
    graph.set(MARK[0 : len(marks)], marks + 0.2)
    graph.add(ft.prior(X[0], truth[0], noise=noise))
    graph.add(ft.between(X[ids[:-1]], X[ids[1:]], steps, noise=noise, loss=ft.Huber(1.3)))
    graph.add(ft.position(X[ids[::50]], truth[::50].translation, noise=noise))
    a, b, c = ((X[ids[k::3]], MARK[ids[k::3] // 10]) for k in range(3))
    graph.add(ft.bearing_range(*a, angles[0::3], reach[0::3], noise=noise))
    graph.add(ft.bearing(*b, angles[1::3], noise=noise))
    graph.add(ft.range(*c, reach[2::3], noise=noise))
    return partial(_solve_afresh, graph)


def _solve_afresh(graph):
    graph.analysis = None
    return ft.solve(graph)


def gtsam_many_kinds(count):
    import gtsam

    truth, marks, guess, steps, angles, reach = _survey(count)
    graph = gtsam.NonlinearFactorGraph()
    values = gtsam.Values()
    models = gtsam.noiseModel
    one, two, three = (models.Isotropic.Sigma(size, 0.1) for size in (1, 2, 3))
    robust = models.Robust.Create(models.mEstimator.Huber.Create(1.3), three)
    graph.add(gtsam.PriorFactorPose2(0, gtsam.Pose2(*truth[0].params), three))
    for k, mark in enumerate(marks):
        values.insert(count + k, mark + 0.2)
    for k, step in enumerate(steps.params):
        graph.add(gtsam.BetweenFactorPose2(k, k + 1, gtsam.Pose2(*step), robust))
    for k, pose in enumerate(guess.params):
        values.insert(k, gtsam.Pose2(*pose))
        ends = (k, count + k // 10)
        angle = gtsam.Rot2(angles[k])
        if k % 50 == 0:
            graph.add(gtsam.PoseTranslationPrior2D(k, gtsam.Pose2(*truth[k].params), two))
        if k % 3 == 0:
            graph.add(gtsam.BearingRangeFactor2D(*ends, angle, reach[k], two))
        elif k % 3 == 1:
            graph.add(gtsam.BearingFactor2D(*ends, angle, one))
        else:
            graph.add(gtsam.RangeFactor2D(*ends, reach[k], one))
    return _gtsam_solve(gtsam, graph, values)


_SPAN = 3
_STATE = 12


def _band(count):
    rng = np.random.default_rng(2)
    return rng.normal(size=(_SPAN, 18, _STATE)), rng.normal(size=(count - _SPAN + 1, 18))


def wide_factors(count):
    """Each joins three states of twelve numbers."""
    (blocks, targets) = _band(count)
    state = ft.Variables("s", ft.Vec(_STATE))
    graph = ft.Graph()

    @ft.factor
    def spline(target: ft.Vec(18), *states: ft.Vec(_STATE)):
        return sum(block @ own for block, own in zip(blocks, states, strict=True)) - target

    graph.set(state[0:count], np.zeros(_STATE))
    members = (state[k : k + len(targets)] for k in range(_SPAN))
    graph.add(spline(targets, *members, noise=ft.Noise.sigma(1.0)))
    return partial(_solve_afresh, graph)


def gtsam_wide_factors(count):
    """As a linear graph, which spares it callbacks into Python and a second iteration."""
    import gtsam

    (blocks, targets) = _band(count)
    graph = gtsam.GaussianFactorGraph()
    for first, target in enumerate(targets):
        terms = itertools.chain(*enumerate(blocks, first))
        graph.add(*terms, target, gtsam.noiseModel.Unit.Create(18))
    return graph.optimize


def _decay(parameters, time, measured):
    return parameters[0] * np.exp(-parameters[1] * time) + parameters[2] - measured


@ft.factor
def decay(parameters: ft.Vec3, time: float, measured: float):
    return _decay(parameters, time, measured)


def _readings(count):
    times = np.linspace(0, 4, count)
    return times, _decay([2.5, 1.3, 0.5], times, np.random.default_rng(3).normal(0, 0.1, count))


def curve_fit(count):
    readings = _readings(count)
    parameters = ft.Variables("p", ft.Vec3)

    def fit():
        graph = ft.Graph()
        graph.set(parameters[0], [1.0, 1.0, 0.0])
        graph.add(decay(parameters[0], *readings, noise=ft.Noise.sigma(0.1)))
        return ft.solve(graph)

    return fit


def scipy_curve_fit(count):
    from scipy.optimize import least_squares

    return partial(least_squares, _decay, [1.0, 1.0, 0.0], args=_readings(count), method="lm")


def covariances(poses, *, chosen):
    _, x, solution = _solved(poses)

    def query():
        vars(solution).pop("_marginals", None)  # which would keep the factorisation
        return solution.covariance(x[range(poses)[chosen]])

    return query


def gtsam_covariances(poses, *, chosen):
    gtsam, graph, values = _gtsam_solved(poses)
    return lambda: list(
        map(gtsam.Marginals(graph, values).marginalCovariance, range(poses)[chosen])
    )


def marginalize(poses):
    graph, x, solution = _solved(poses)
    return partial(ft.marginalize, graph, x[0 : poses // 2], solution)


def gtsam_marginalize(poses):
    _, graph, values = _gtsam_solved(poses)
    return lambda: graph.linearize(values).eliminatePartialMultifrontal(list(range(poses // 2)))


def bayes_net(poses):
    graph, _, solution = _solved(poses)
    return lambda: ft.linearize(graph, solution).eliminate().solve()


def gtsam_bayes_net(poses):
    _, graph, values = _gtsam_solved(poses)
    return lambda: graph.linearize(values).eliminateSequential().optimize()


def _covariance_job(name, sizes, chosen):
    ours, theirs = (partial(side, chosen=chosen) for side in (covariances, gtsam_covariances))
    return Job(name, sizes, ours, "GTSAM", theirs)


JOBS = [
    Job("add poses and factors singly", POSES, add_singly, "GTSAM", gtsam_add),
    Job("compose, set and add poses singly", POSES, compose_singly, "GTSAM", gtsam_compose),
    Job("add them in bulk", POSES, add_in_bulk, "GTSAM", gtsam_add),
    Job("read all values", POSES, read_values, "GTSAM", gtsam_read_values),
    Job(
        "three poses: solve again",
        (3,),
        lambda _: partial(ft.solve, _three_poses()),
        "GTSAM",
        partial(gtsam_three_poses, anew=False),
    ),
    Job(
        "three poses: build and solve",
        (3,),
        lambda _: lambda: ft.solve(_three_poses()),
        "GTSAM",
        partial(gtsam_three_poses, anew=True),
    ),
    Job("build and solve a curve fit", (30, 3000, 30_000), curve_fit, "SciPy", scipy_curve_fit),
    Job("solve six kinds of factor", POSES, many_kinds, "GTSAM", gtsam_many_kinds),
    Job("solve wide factors", POSES, wide_factors, "GTSAM", gtsam_wide_factors),
    _covariance_job("one covariance", POSES, slice(-1, None)),
    _covariance_job("all covariances", (100, 300, 3000), slice(None)),
    Job("marginalise half", POSES, marginalize, "GTSAM", gtsam_marginalize),
    Job("linearise, eliminate, substitute", POSES, bayes_net, "GTSAM", gtsam_bayes_net),
    Job("diagnose", POSES, lambda poses: partial(ft.diagnose, *_solved(poses)[::2])),
]
