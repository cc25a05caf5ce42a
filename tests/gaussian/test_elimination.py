"""Linear graphs, Bayes nets and trees against dense NumPy and worked examples."""

import json

import numpy as np
import pytest

import factree as ft
from factree.symbolic.orderings import METHOD_NAMES
from tests.support.oracles import UNIT, Loop, data_file, finite_differences

x = ft.Variables("x", ft.Scalar)
mark = ft.Variables("l", ft.Scalar)
SOLVERS = ["qr", "cholesky"]


def close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


class RandomLinear:
    """Linear factors on vectors of mixed sizes, with their dense rows beside them."""

    def __init__(self, seed, count=25):
        self.rng = np.random.default_rng(seed)
        self.graph = ft.Graph()
        self.keys = []
        self.starts = [0]
        self.rows = []
        for _ in range(count):
            self.graph.add(self.factor_on([self.new_variable()]))
        for _ in range(count):
            self.graph.add(self.factor_on(self.rng.integers(count, size=self.rng.integers(2, 5))))

    def new_variable(self):
        size = int(self.rng.choice([1, 2, 3, 6, 11]))
        self.keys.append(ft.Variables(f"v{size}", ft.Vec(size))[len(self.keys)])
        self.starts.append(self.starts[-1] + size)
        return len(self.keys) - 1

    def factor_on(self, members):
        height = (
            np.diff(self.starts)[members].max() + 2
            if len(members) == 1
            else self.rng.integers(1, 12)
        )
        row = np.zeros((height, 400))
        blocks = []
        sigmas = self.rng.uniform(0.5, 2, height)
        for k in members:
            blocks.append(
                (self.keys[k], self.rng.normal(size=(height, self.keys[k].family.space.dim)))
            )
            row[:, self.starts[k] : self.starts[k + 1]] += blocks[-1][1]
        row[:, -1] = self.rng.normal(size=height)
        self.rows.append(row / sigmas[:, None])
        return ft.linear_factor(blocks, row[:, -1], noise=ft.Noise.sigma(sigmas))

    def dense(self, keys):
        """A and b, with the columns of these variables."""
        rows = np.vstack(self.rows)
        columns = [np.arange(*self.starts[int(key.ids) : int(key.ids) + 2]) for key in keys]
        return rows[:, np.concatenate(columns)], rows[:, -1]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("solver", SOLVERS)
def test_matrices_conditionals_and_the_mean(seed, solver):
    system = RandomLinear(seed)
    linear = ft.linearize(system.graph)
    a, b = system.dense(linear.index)
    information, vector = linear.information()
    close(information.toarray(), a.T @ a)
    close(vector, a.T @ b)
    assert linear.jacobian()[0].shape == a.shape
    firsts = [linear.index[key][0] for key in linear.index]
    joined = (abs(a).T @ abs(a))[np.ix_(firsts, firsts)] > 0
    assert np.array_equal(linear.adjacency().toarray(), joined & ~np.eye(25, dtype=bool))
    expected = np.linalg.lstsq(a, b, rcond=None)[0]
    close(linear.solve(linear_solver=solver).vector, expected)
    solution = ft.solve(system.graph, linear_solver=solver)
    close(np.concatenate([solution[key] for key in linear.index]), expected)

    order = [system.keys[k] for k in np.random.default_rng(seed).permutation(25)]
    net = linear.eliminate(ordering=order, linear_solver=solver)
    (a, b) = system.dense(order)
    root, target = net.square_root()
    close(root.toarray(), np.linalg.cholesky(a.T @ a).T)
    close(root.T @ target, a.T @ b)
    assert root.nnz == ft.ordering_cost(system.graph, order).entries
    assert net.log_determinant() == pytest.approx(np.linalg.slogdet(a.T @ a)[1])
    mean = net.solve()
    assert [conditional.variable for conditional in net] == order
    for conditional in net:
        given = np.concatenate([[], *(mean[key] for key in conditional.separator)])
        close(conditional.R @ mean[conditional.variable] + conditional.S @ given, conditional.d)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("solver", SOLVERS)
def test_partial_elimination_marginals_and_conditioning(seed, solver):
    system = RandomLinear(seed)
    linear = ft.linearize(system.graph)
    gone = system.keys[: 4 * seed + 1]
    net = linear.eliminate(gone, linear_solver=solver)
    kept = list(net.remaining.index)
    (a, b) = system.dense(gone + kept)
    size = system.starts[len(gone)]
    mean = np.linalg.lstsq(a, b, rcond=None)[0]
    covariance = np.linalg.inv(a.T @ a)
    for marginal in (net.remaining, linear.marginalize(gone)):
        close(np.linalg.inv(marginal.information()[0].toarray()), covariance[size:, size:])
        close(marginal.solve().vector, mean[size:])
        matrix, target = marginal.jacobian()
        assert ((matrix @ mean[size:] - target) ** 2).sum() == pytest.approx(
            ((a @ mean - b) ** 2).sum()
        )
    rest = net.remaining.solve()
    back = net.solve({key: rest[key] for key in kept})
    close(np.concatenate([back[key] for key in gone]), mean[:size])
    assert {variable for clique in net.bayes_tree() for variable in clique.frontals} == set(gone)

    known = {key: np.ones(key.family.space.dim) for key in gone}
    expected = np.linalg.lstsq(a[:, size:], b - a[:, :size].sum(axis=1), rcond=None)[0]
    close(linear.condition(known).solve().vector, expected)
    conditioned = ft.solve(ft.condition(system.graph, known))
    close(np.concatenate([conditioned[key] for key in kept]), expected)
    close(linear.information()[1], system.dense(linear.index)[0].T @ b)


def test_samples_have_the_mean_and_covariance():
    system = RandomLinear(0, 5)
    draws = ft.linearize(system.graph).eliminate().sample(40_000, rng=1)
    a, b = system.dense(system.keys)
    whitened = (
        np.hstack([draws[key] for key in system.keys]) - np.linalg.lstsq(a, b, rcond=None)[0]
    ) @ np.linalg.cholesky(a.T @ a)
    close(whitened.mean(axis=0), 0, 0.03)
    close(np.cov(whitened.T), np.eye(a.shape[1]), 0.04)


@pytest.mark.parametrize("seed", range(4))
def test_updates_give_the_r_of_all_rows_and_say_which_changed(seed):
    system = RandomLinear(seed, 12)
    net = ft.linearize(system.graph).eliminate()
    for step in range(10):
        before = {conditional.variable: conditional for conditional in net}
        addition = ft.Graph()
        if step % 2:
            addition.add(system.factor_on([system.new_variable()]))
        addition.add(
            system.factor_on([system.rng.integers(len(system.keys)), len(system.keys) - 1])
        )
        changed = net.update(addition)
        for key, old in before.items():
            assert np.array_equal(net[key].d, old.d) == (key not in changed)
        if step % 3 == 0:
            a, b = system.dense(net.index)
            close(net.square_root()[0].toarray(), np.linalg.cholesky(a.T @ a).T)
            close(net.solve().vector, np.linalg.lstsq(a, b, rcond=None)[0])
    with pytest.raises(ft.UnderconstrainedError, match=r"l\[0\]"):
        net.update(ft.linear_factor({x[0]: 1, mark[0]: 1}, 0, noise=UNIT))
    assert len(net) == len(system.keys)
    close(net.solve().vector, np.linalg.lstsq(*system.dense(net.index), rcond=None)[0])


def test_an_update_of_poses_is_linearised_where_the_net_was():
    loop = Loop(ft.SE2)
    loop.graph.fix(loop.x[0])
    loop.graph.fix(loop.x[2], components=[0])
    net = ft.linearize(loop.graph).eliminate()
    closures = ft.between(loop.x[[0, 2]], loop.x[[5, 7]], ft.SE2.identity(), noise=UNIT)
    net.update(closures)
    loop.graph.add(closures)
    close(net.solve()[loop.all], ft.linearize(loop.graph).solve()[loop.all])
    close((loop.graph[loop.x[2]].rotation @ net.solve()[loop.x[2]][:2])[0], 0)


def test_the_jacobian_of_a_nonlinear_graph():
    loop = Loop(ft.SE3)
    loop.graph.fix(loop.x[0])
    function = loop.around(loop.graph[loop.all])
    matrix, target = ft.linearize(loop.graph).jacobian()
    close(matrix.toarray(), finite_differences(function, [np.zeros(48)], [48]), 1e-6)
    close(-target, function(np.zeros(48)))


def test_the_corridor():
    graph = ft.Graph()
    graph.add(ft.prior(x[0], 0.0, noise=ft.Noise.sigma(0.01)))
    graph.add(ft.between(x[0:5], x[1:6], 1.0, noise=ft.Noise.sigma(0.1)))
    graph.add(
        ft.between(
            x[[1, 2, 3, 3, 4, 5]],
            mark[[0, 0, 0, 1, 1, 1]],
            [1, 0, -1] * 2,
            noise=ft.Noise.sigma(0.2),
        )
    )
    solution = ft.solve(graph)
    linear = ft.linearize(graph)
    assert linear.information()[0].nnz == 30
    sigmas = np.sqrt(solution.joint_covariance(x[0:6], mark[0:2]).diagonal())
    close(sigmas, [0.01, 0.1, 0.137, 0.162, 0.186, 0.205, 0.167, 0.210], 6e-4)
    for reduced in (linear.marginalize(x), ft.linearize(ft.marginalize(graph, x))):
        information = reduced.information()[0].toarray()
        close(information, [[48.8, -20.1], [-20.1, 31.03]], 0.05)
        close(np.linalg.inv(information), solution.joint_covariance(mark[0:2]))


def test_fill_of_a_chain_with_landmarks():
    graph = ft.Graph()
    j = np.arange(12)[:, None]
    graph.add(ft.between(x[0:59], x[1:60], 1.0, noise=UNIT))
    graph.add(ft.between(x[50 * j // 11 + np.arange(10)], mark[j], 0.0, noise=UNIT))
    assert ft.linearize(graph).adjacency().nnz == 2 * 179
    assert ft.ordering_cost(graph, [x, mark]).new_edges == 371
    assert ft.ordering_cost(graph, [mark, x]).new_edges == 346
    assert ft.ordering_cost(graph, "minimum-degree").new_edges <= 11


def test_the_textbook_bayes_net_and_tree():
    graph = ft.Graph()
    graph.add(ft.prior(x[1], 0.0, noise=UNIT))
    graph.add(ft.between(x[1:3], x[2:4], 1.0, noise=UNIT))
    graph.add(ft.between(x[1:4], mark[[1, 1, 2]], 1.0, noise=UNIT))
    net = ft.linearize(graph).eliminate(ordering=[mark[1], mark[2], x[1], x[2], x[3]])
    assert repr(net) == "p(l[1] | x[1], x[2]) p(l[2] | x[3]) p(x[1] | x[2]) p(x[2] | x[3]) p(x[3])"
    tree = net.bayes_tree()
    cliques = {frozenset(map(str, clique.frontals + clique.separator)) for clique in tree}
    assert cliques == {frozenset(c.split()) for c in ("l[1] x[1] x[2]", "l[2] x[3]", "x[2] x[3]")}
    assert tree[mark[1]].parent is tree[x[2]]
    assert tree.roots == [tree[x[3]]]


def test_the_ring_under_every_ordering():
    scene = json.loads(data_file("scenes/ring.json").read_text())
    sightings = np.array(
        [(t, j) for t, seen in enumerate(scene["points_seen_from_pose"]) for j in seen]
    )
    pose = ft.Variables("pose", ft.SE3)
    point = ft.Variables("point", ft.Vec3)
    graph = ft.Graph()
    angles = 2 * np.pi * np.arange(60) / 60
    rng = np.random.default_rng(0)
    poses = ft.SE3.exp(np.outer(angles, [0, 0, 0, 0, 0, 1])) @ ft.SE3.exp([10, 0, 0, 0, 0, 0])
    points = np.array(scene["points"])

    @ft.factor
    def pixel(camera: ft.SE3, place: ft.Vec3, measured: ft.Vec2):
        seen = camera.inverse() @ place
        return 300 * seen[..., 1:] / seen[..., :1] - measured

    t, j = sightings.T
    graph.set(pose[0:60], poses.retract(rng.normal(0, 0.01, (60, 6))))
    graph.set(point[0:120], points + rng.normal(0, 0.05, (120, 3)))
    graph.add(ft.prior(pose[0], poses[0], noise=ft.Noise.sigma(0.01)))
    graph.add(
        ft.between(
            pose[0:59], pose[1:60], poses[:-1].inverse() @ poses[1:], noise=ft.Noise.sigma(0.05)
        )
    )
    graph.add(pixel(pose[t], point[j], pixel.function(poses[t], points[j], 0), noise=UNIT))
    linear = ft.linearize(graph)
    assert (linear.jacobian()[0].shape[1], graph.factor_count) == (720, 851)

    second = np.array([np.sort(t[j == k])[1] for k in range(120)])
    orders = {
        38_718: [point, pose],
        142_776: [pose, point[list(dict.fromkeys(j.tolist()))]],
        51_903: [[pose[k], point[j[(t == k) & (second[j] == k)]]] for k in range(60)],
        35_586: "minimum-degree",
    }
    assert {ft.ordering_cost(graph, order).entries: order for order in orders.values()} == orders
    assert ft.ordering_cost(graph).entries <= 1.05 * 35_586
    constrained = ft.Ordering("colamd", first=point[0:9], groups=[pose[0:5]], last=pose[59])
    order = list(linear.eliminate(ordering=constrained).index)
    assert (set(order[:9]), set(order[9:14]), order[-1]) == (
        set(point[0:9]),
        set(pose[0:5]),
        pose[59],
    )
    step = linear.solve().vector
    for ordering in [*orders.values(), *METHOD_NAMES, constrained]:
        for solver in SOLVERS:
            close(linear.solve(ordering=ordering, linear_solver=solver).vector, step)
            close(
                ft.solve(graph, ordering=ordering, linear_solver=solver)[point[0:120]], points, 1e-8
            )


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g: ft.solve(g, ordering=[x[0], x[2]]), ft.InvalidValueError, r"leaves out x\[1\]"),
        (lambda g: ft.solve(g, ordering=[x, x[2]]), ft.InvalidValueError, r"x\[2\] twice"),
        (
            lambda g: ft.solve(g, ordering=ft.Ordering(last=x[9])),
            ft.UnknownVariableError,
            r"x\[9\]",
        ),
        (
            lambda g: ft.linearize(g).eliminate(),
            ft.UnderconstrainedError,
            r"x\[0\.\.2\] can move together",
        ),
        (lambda g: ft.linearize(g).eliminate(x[0]).solve(), ft.MissingValueError, r"x\[1\]"),
        (lambda g: ft.linearize(g).condition({x[0]: [1, 2]}), ft.ShapeError, r"x\[0\]"),
        (lambda g: ft.marginalize(g, mark), ft.UnknownVariableError, "no family"),
        (
            lambda _: ft.linear_factor({x[0]: [[1, 2]]}, 0, noise=UNIT),
            ft.ShapeError,
            r"block of x\[0\]",
        ),
        (lambda _: ft.linear_factor({x[0]: np.nan}, 0, noise=UNIT), ft.InvalidValueError, "NaN"),
    ],
)
def test_bad_input_is_named(call, error, words):
    graph = ft.Graph()
    graph.add(ft.between(x[0:2], x[1:3], 1.0, noise=UNIT))
    with pytest.raises(error, match=words):
        call(graph)
