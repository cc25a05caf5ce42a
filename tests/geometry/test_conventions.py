"""Each peer gets a loop of poses with converted noise, and must give the converted marginal."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import factree as ft

EDGES = [(0, 1), (1, 2), (2, 0)]


@pytest.fixture(params=[ft.SE2, ft.SE3], ids=["SE2", "SE3"])
def loop(request):
    """The poses, measurements and information, and a check of a peer's covariance of pose 2."""
    group = request.param
    rng = np.random.default_rng(0)
    poses = group.exp(rng.normal(size=(3, group.dim)))
    a, b = np.transpose(EDGES)
    steps = poses[a].inverse() @ poses[b]
    roots = rng.normal(size=(3, 8, group.dim))
    information = roots.swapaxes(-1, -2) @ roots
    x = ft.Variables("x", group)
    graph = ft.Graph()
    graph.set(x[0:3], poses)
    graph.fix(x[0])
    graph.add(ft.between(x[a], x[b], steps, noise=ft.Noise.information(information)))
    solution = ft.solve(graph)
    ours = solution.covariance(x[2])

    def check(theirs, name):
        assert np.allclose(ft.convert_covariance(ours, poses[2], target=name), theirs, atol=1e-6)
        assert np.allclose(ft.convert_covariance(theirs, poses[2], source=name), ours, atol=1e-6)

    check(solution.covariance(x[2], frame="world"), "ros")
    return poses, steps, information, check


def test_gtsam(loop):
    gtsam = pytest.importorskip("gtsam")
    (poses, steps, information, check) = loop
    name = f"Pose{poses.point_size}"
    graph = gtsam.NonlinearFactorGraph()
    values = gtsam.Values()

    def pose(own):
        return gtsam.Pose2(*own.to_xytheta()) if own.dim == 3 else gtsam.Pose3(own.to_matrix())

    for k, own in enumerate(poses):
        values.insert(k, pose(own))
    graph.add(getattr(gtsam, f"NonlinearEquality{name}")(0, pose(poses[0])))
    weights = ft.convert_information(information, steps, target="gtsam")
    for ends, step, weight in zip(EDGES, steps, weights, strict=True):
        noise = gtsam.noiseModel.Gaussian.Information(weight)
        graph.add(getattr(gtsam, f"BetweenFactor{name}")(*ends, pose(step), noise))
    check(gtsam.Marginals(graph, values).marginalCovariance(2), "gtsam")


def test_g2o(loop, tmp_path):
    g2o = pytest.importorskip("g2opy")
    (poses, steps, information, check) = loop
    tag = "SE2" if poses.dim == 3 else "SE3:QUAT"

    def text(pose, *more):
        numbers = pose.to_xytheta() if pose.dim == 3 else pose.to_xyz_xyzw()
        return " ".join(map(str, [*numbers, *more]))

    weights = ft.convert_information(information, steps, target="g2o-edge")
    lines = [f"VERTEX_{tag} {k} {text(pose)}" for k, pose in enumerate(poses)]
    for (a, b), step, weight in zip(EDGES, steps, weights, strict=True):
        lines.append(f"EDGE_{tag} {a} {b} {text(step, *weight[np.triu_indices(poses.dim)])}")
    (tmp_path / "loop.g2o").write_text("\n".join(lines) + "\n")
    optimizer = g2o.SparseOptimizer()
    blocks = g2o.BlockSolverX(g2o.LinearSolverEigenX())
    optimizer.set_algorithm(g2o.OptimizationAlgorithmGaussNewton(blocks))
    optimizer.load(str(tmp_path / "loop.g2o"))
    optimizer.vertex(0).set_fixed(True)
    optimizer.initialize_optimization()
    edges = list(optimizer.edges())

    def whitened(vertex, step):
        vertex.push()
        vertex.oplus(step)
        optimizer.compute_active_errors()
        vertex.pop()
        return np.hstack([np.linalg.cholesky(e.information()).T @ e.error for e in edges])

    # The binding cannot return marginals, so these come from g2o's own steps and errors.
    moves = [(optimizer.vertex(k), h) for k in (1, 2) for h in 1e-6 * np.eye(poses.dim)]
    slopes = np.array([whitened(vertex, h) - whitened(vertex, -h) for vertex, h in moves]) / 2e-6
    check(np.linalg.inv(slopes @ slopes.T)[poses.dim :, poses.dim :], "g2o-vertex")


def example_residual(step, a, turn_a, b, turn_b):
    """The errors of Ceres's examples pose_graph_2d and pose_graph_3d."""
    if step.dim == 3:
        seen = Rotation.from_euler("z", -turn_a[0]).as_matrix()[:2, :2] @ (b - a)
        return np.append(seen - step.translation, ft.wrap_angle(turn_b - turn_a - step.angle))
    first = Rotation.from_quat(turn_a)
    second = Rotation.from_quat(turn_b)
    left = step.rotation.to_scipy() * (first.inv() * second).inv()
    seen = first.inv().apply(b - a)
    return np.append(seen - step.translation, 2 * left.as_quat(canonical=True)[:3])


def test_ceres(loop):
    ceres = pytest.importorskip("pyceres")
    (poses, steps, information, check) = loop
    rows = poses.to_xytheta() if poses.dim == 3 else poses.to_xyz_xyzw()
    blocks = [[part.copy() for part in np.split(row, [poses.point_size])] for row in rows]
    sizes = [len(part) for part in blocks[0]] * 2

    class Edge(ceres.CostFunction):
        def __init__(self, step, weight):
            super().__init__()
            self.step = step
            self.root = np.linalg.cholesky(weight).T
            self.set_num_residuals(poses.dim)
            self.set_parameter_block_sizes(sizes)

        def Evaluate(self, parameters, residuals, jacobians):  # noqa: N802
            def at(flat):
                parts = np.split(flat, np.cumsum(sizes)[:-1])
                return self.root @ example_residual(self.step, *parts)

            flat = np.concatenate(parameters)
            residuals[:] = at(flat)
            slopes = np.transpose([at(flat + h) - at(flat - h) for h in 1e-6 * np.eye(len(flat))])
            parts = np.hsplit(slopes / 2e-6, np.cumsum(sizes)[:-1])
            for target, part in zip(jacobians or (), parts, strict=False):
                if target is not None:
                    target[:] = part.ravel()
            return True

    problem = ceres.Problem()
    costs = list(map(Edge, steps, ft.convert_information(information, steps, target="ceres-edge")))
    for cost, (a, b) in zip(costs, EDGES, strict=True):
        problem.add_residual_block(cost, None, blocks[a] + blocks[b])
    for _, turn in blocks if poses.dim == 6 else ():
        problem.set_manifold(turn, ceres.EigenQuaternionManifold())
    for part in blocks[0]:
        problem.set_parameter_block_constant(part)
    covariance = ceres.Covariance(ceres.CovarianceOptions())
    (place, turn) = blocks[2]
    assert covariance.compute([(place, place), (place, turn), (turn, turn)], problem)
    block = covariance.get_covariance_block_tangent_space
    found = [[block(a, b, problem) for b in blocks[2]] for a in blocks[2]]
    check(np.block(found), "ceres-parameter")


def test_bad_arguments_are_named():
    pose = ft.SE3.identity(2)
    eye = np.eye(6)
    for error, words, arguments, options in [
        (ft.InvalidValueError, "g2o-vertex, g2o-edge", (eye, pose), {"source": "g2o"}),
        (ft.ShapeError, r"\(..., 6, 6\)", (np.eye(3), pose), {}),
        (ft.ShapeError, "batch shape", ([eye] * 3, pose), {}),
        (ft.InvalidValueError, "NaN", (eye * np.nan, pose), {}),
        (ft.VariableTypeError, "ft.SE2 or ft.SE3", (eye, np.eye(4)), {}),
    ]:
        with pytest.raises(error, match=words):
            ft.convert_information(*arguments, **options)


@pytest.mark.parametrize("name", ["Huber", "Cauchy"])
@pytest.mark.parametrize("length", [0.7, 4.0])
def test_a_loss_of_the_same_name_and_scale_gives_the_same_cost(name, length):
    gtsam, ceres = map(pytest.importorskip, ("gtsam", "pyceres"))
    x = ft.Variables("x", ft.Scalar)
    graph = ft.Graph()
    graph.set(x[0], length)
    graph.add(ft.prior(x[0], 0.0, noise=ft.Noise.sigma(1.0), loss=getattr(ft, name)(1.5)))
    cost = ft.solve(graph).initial_cost
    assert getattr(gtsam.noiseModel.mEstimator, name)(1.5).loss(length) == pytest.approx(cost)
    loss = getattr(ceres, f"{name}Loss")(1.5)
    assert loss.evaluate(length**2)[0] / 2 == pytest.approx(cost)
