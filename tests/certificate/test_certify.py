"""Certificates, against published optima and against dense eigenvalues."""

import numpy as np
import pytest
import scipy.linalg

import factree as ft
from tests.support.places import DATA

GROUPS = [ft.SO2, ft.SE2, ft.SO3, ft.SE3]


@ft.factor
def chordal(a, b, measured):
    """The objective itself, so that a solve ends in one of its local minima."""
    size = a.point_size
    return (b.to_matrix() - a.to_matrix() @ measured.to_matrix())[:size].T


class Case:
    """A ring with some chords, and the dense matrix M of its objective trace(X M X')."""

    def __init__(self, group, seed, noise, count=8, chords=3):
        self.rng = rng = np.random.default_rng(seed)
        self.group = group
        self.size = size = group.point_size
        self.x = ft.Variables(group.__name__, group)[:count]
        self.a = np.append(np.arange(count), rng.integers(count, size=chords))
        self.b = (self.a + np.append(np.ones(count, int), rng.integers(2, 5, chords))) % count
        self.truth = truth = self.random_poses()
        errors = noise * rng.normal(size=(len(self.a), group.dim))
        self.measured = (truth[self.a].inverse() @ truth[self.b]).retract(errors)
        transforms = self.measured.to_matrix()
        self.height = height = transforms.shape[-1]
        self.weights = rng.uniform(1, 3, (len(self.a), 2))[:, [0] * size + [1] * (height - size)]
        self.matrix = np.zeros((count * height, count * height))
        for a, b, transform, weights in zip(self.a, self.b, transforms, self.weights, strict=True):
            incidence = np.zeros((count, height, height))
            incidence[a] = -transform
            incidence[b] = np.eye(height)
            incidence = incidence.reshape(-1, height)
            self.matrix += incidence * weights @ incidence.T

    def random_poses(self):
        return self.group.exp(2 * self.rng.normal(size=(len(self.x), self.group.dim)))

    def local_minimum(self, start):
        """Its graph states the same weights as noise of `ft.between`."""
        graph = ft.Graph()
        graph.set(self.x, start)
        graph.fix(self.x[0])
        ends = self.x[self.a], self.x[self.b], self.measured
        noise = ft.Noise.sigma(self.weights.repeat(self.size, axis=1) ** -0.5)
        edges = graph.add(chordal(*ends, noise=noise))
        solution = ft.solve(graph, initialize=False)
        graph.remove(edges)
        turns = 1 if self.size == 2 else 3
        information = self.weights[:, [-1] * (self.group.dim - turns) + [0] * turns]
        information[:, -turns:] *= self.size - 1
        graph.add(ft.between(*ends, noise=ft.Noise.sigma(information**-0.5)))
        return graph, solution

    def objective(self, poses):
        stacked = np.hstack(poses.to_matrix()[:, : self.size])
        return np.trace(stacked @ self.matrix @ stacked.T)

    def least_eigenvalue(self, poses):
        """Of SE-Sync's certificate matrix, with the translations eliminated."""
        is_turn = np.arange(len(self.matrix)) % self.height < self.size
        cross = self.matrix[is_turn][:, ~is_turn]
        inverse = np.linalg.pinv(self.matrix[~is_turn][:, ~is_turn], rcond=1e-10)
        reduced = self.matrix[is_turn][:, is_turn] - cross @ inverse @ cross.T
        rotations = poses.to_matrix()[:, : self.size, : self.size]
        products = (reduced @ np.hstack(rotations).T).reshape(rotations.shape) @ rotations
        multipliers = scipy.linalg.block_diag(*(products + products.swapaxes(-1, -2)) / 2)
        return np.linalg.eigvalsh(reduced - multipliers)[0]


@pytest.mark.parametrize("group", GROUPS)
def test_the_verdict_agrees_with_dense_eigenvalues(group):
    verdicts = set()
    for seed in range(16):
        case = Case(group, seed, noise=[0.05, 0.8][seed % 2])
        graph, solution = case.local_minimum(case.random_poses() if seed % 4 else case.truth)
        proof = ft.certify(graph, solution, staircase=False)
        assert proof.objective == pytest.approx(case.objective(solution[case.x]), rel=1e-6)
        assert proof.is_global == (case.least_eigenvalue(solution[case.x]) > -1e-5)
        assert proof.lower_bound <= 2 * case.local_minimum(case.truth)[1].cost
        verdicts.add(proof.is_global)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("group", "wanted"),
    [(ft.SE2, 5), (ft.SO3, 3), *(pytest.param(g, 25, marks=pytest.mark.slow) for g in GROUPS)],
)
def test_no_local_minimum_is_certified_and_the_staircase_leaves_it(group, wanted):
    case = Case(group, 0, noise=0.03, count=30, chords=4)
    optimum = 2 * case.local_minimum(case.truth)[1].cost
    found = 0
    for _ in range(20 * wanted):
        graph, solution = case.local_minimum(case.random_poses())
        if found < wanted and 2 * solution.cost > 1.001 * optimum:
            found += 1
            proof = ft.certify(graph, solution)
            assert proof.is_tight
            assert not proof.is_global
            assert "local minimum" in proof.verdict
            assert optimum * (1 - 2e-5) < proof.lower_bound <= optimum
            assert case.objective(proof[case.x]) == pytest.approx(optimum, rel=1e-6)
            assert np.array_equal(proof[case.x[0]].params, solution[case.x[0]].params)
    assert found == wanted


def test_a_relaxation_that_is_not_tight_gives_its_gap():
    case = Case(ft.SE2, 1, noise=2.0, chords=12)
    proof = ft.certify(*case.local_minimum(case.truth))
    assert "not tight" in proof.verdict
    assert not proof.is_tight
    assert not proof.is_global
    assert case.objective(proof[case.x]) == pytest.approx(proof.best_objective)
    least = min(2 * case.local_minimum(case.random_poses())[1].cost for _ in range(30))
    assert 0.5 * least < proof.lower_bound < least
    assert proof.gap == proof.best_objective - proof.lower_bound


x = ft.Variables("x", ft.SE2)
UNIT = ft.Noise.sigma(1.0)


def ring(graph, first=0, unit=1.0, origin=0.0, turns=1, error=0.02):
    """Twenty poses whose start winds so many times, where the measurements wind once."""
    ids = np.arange(20)
    angles = ids * np.pi / 10
    places = origin + unit * np.column_stack([np.sin(angles), -np.cos(angles)])
    graph.set(x[first + ids], np.column_stack([places, turns * angles]))
    step = [unit * np.sin(np.pi / 10), unit * (1 - np.cos(np.pi / 10)), np.pi / 10 + error]
    noise = ft.Noise.sigma([unit, unit, 0.1])
    graph.add(ft.between(x[first + ids], x[first + (ids + 1) % 20], step, noise=noise))
    return graph


def certified(graph, **options):
    return ft.certify(graph, ft.solve(graph, initialize=False), **options)


@pytest.mark.parametrize(("unit", "origin"), [(1e-6, 0.0), (1e6, 0.0), (1.0, 6e6)])
def test_units_and_origins_do_not_matter(unit, origin):
    proof = certified(ring(ft.Graph(), unit=unit, origin=origin))
    assert proof.is_global
    assert proof.objective == pytest.approx(certified(ring(ft.Graph())).objective)
    assert not certified(ring(ft.Graph(), unit=unit, origin=origin, turns=0)).is_global


def test_a_graph_without_noise_is_certified():
    assert certified(ring(ft.Graph(), error=0.0)).is_global


def test_a_pose_that_is_only_joined_to_itself():
    graph = ft.Graph()
    graph.set(x[0], [1.0, 2.0, 3.0])
    graph.add(ft.between(x[0], x[0], [0.3, 0.4, 0.0], noise=UNIT))
    proof = certified(graph)
    assert proof.is_global
    assert proof.objective == pytest.approx(0.25)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_long_path_with_little_noise_is_certified(dimensions):
    graph, _ = ft.simulate_pose_graph(
        1000, dimensions=dimensions, translation_sigma=1e-3, rotation_sigma=1e-4
    )
    assert certified(graph).is_global


def test_each_connected_piece_is_judged():
    alone = certified(ring(ft.Graph()))
    graph = ring(ring(ft.Graph()), first=100, turns=0)
    graph.set(x[50], [1.0, 2.0, 3.0])
    graph.fix(x[107])
    proof = certified(graph)
    assert not proof.is_global
    assert proof.best_objective == pytest.approx(2 * alone.objective)
    assert np.array_equal(proof[x[[50, 107]]].params, graph[x[[50, 107]]].params)


def test_what_the_objective_cannot_express_is_refused():
    point = ft.Variables("point", ft.Vec2)
    flat = ft.Noise.information(np.diag([1.0, 0.0, 1.0]))
    for error, words, factors in [
        (ft.VariableTypeError, "is neither", ft.prior(point[0], [0.0, 0.0], noise=UNIT)),
        (
            ft.InvalidValueError,
            "loss",
            ft.between(x[0], x[2], [0, 0, 0], noise=UNIT, loss=ft.Huber(1)),
        ),
        (ft.InvalidValueError, "one anchor", ft.prior(x[[0, 5]], [0, 0, 0], noise=UNIT)),
        (ft.NoiseError, "some direction", ft.between(x[0], x[2], [0, 0, 0], noise=flat)),
    ]:
        graph = ring(ft.Graph())
        graph.add(factors)
        with pytest.raises(error, match=words):
            ft.certify(graph, ft.solve(graph))
    with pytest.raises(ft.VariableTypeError, match="has none"):
        certified(ft.Graph())


@pytest.mark.skipif(not DATA.exists(), reason="needs the real data; set FACTREE_DATA")
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("pose2/intel", 52.35),
        ("pose3/parking-garage", 1.263),
        pytest.param("pose2/city10000", 638.6, marks=pytest.mark.slow),
        pytest.param("pose3/sphere2500", 1687, marks=pytest.mark.slow),
    ],
)
def test_the_published_optima(name, published):
    graph = ft.read(DATA / f"{name}.g2o.gz")
    proof = ft.certify(graph, ft.solve(graph))
    assert proof.is_global
    assert float(f"{proof.objective:.4g}") == float(f"{proof.lower_bound:.4g}") == published


def test_the_report_shows_the_verdict(tmp_path):
    pytest.importorskip("matplotlib")
    graph = ring(ft.Graph())
    ft.plot.report(tmp_path / "ring.html", graph, ft.solve(graph))
    assert "in the basin of the global optimum" in (tmp_path / "ring.html").read_text("utf-8")


@pytest.mark.parametrize("sigma", [1e-6, 1e-9, 1e-11])
def test_a_rigid_link_does_not_certify_a_twisted_ring(sigma):
    x = ft.Variables("x", ft.SE2)
    ring = np.arange(20)
    graph = ft.Graph()
    graph.add(ft.between(x[ring], x[(ring + 1) % 20], [0.3, 0.05, 0.32], noise=ft.Noise.sigma(0.1)))
    graph.add(ft.between(x[0], x[20], [0.1, 0, 0], noise=ft.Noise.sigma(sigma)))
    graph.set(x[ring], np.outer(ring, [0, 0, -0.32]))
    graph.set(x[20], [0.1, 0, 0])
    graph.fix(x[0])
    assert not ft.certify(graph, ft.solve(graph, initialize=False)).is_global
