"""`np.linalg` inside factors."""

import json

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import factree as ft
from factree.autodiff import bulk
from factree.autodiff.scalars import stack
from tests.support.oracles import UNIT, assert_derivatives_match, data_file


def compiled(function, matrices):
    def formula(*entries):
        return np.ravel(function(stack(entries).reshape(matrices.shape[1:]))).tolist()

    return bulk.evaluate(formula, list(matrices.reshape(len(matrices), -1).T))


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(
    "function",
    [
        np.linalg.inv,
        np.linalg.det,
        lambda a: np.stack(np.linalg.slogdet(a)),
        lambda a: np.linalg.solve(a, np.arange(1.0, len(a) + 1)),
        lambda a: np.linalg.solve(np.eye(len(a))[::-1], a),
        lambda a: np.linalg.cholesky(np.tril(a @ a.T)),
        pytest.param(
            lambda a: np.linalg.cholesky(np.triu(a @ a.T), upper=True),
            marks=pytest.mark.skipif(np.__version__ < "2", reason="needs NumPy 2"),
        ),
        lambda a: np.trace(np.linalg.matrix_power(a, -2)),
    ],
)
def test_values_match_lapack_at_any_scale_and_need_pivoting(function, size):
    rng = np.random.default_rng(size)
    matrices = rng.normal(size=(64, size, size)) * 10 ** rng.uniform(-30, 30, (64, 1, 1))
    matrices[::2, 0, 0] *= size == 1
    expected = np.array([np.ravel(function(matrix)) for matrix in matrices])
    scale = abs(expected).max(axis=1, keepdims=True)
    np.testing.assert_allclose(compiled(function, matrices) / scale, expected / scale, atol=1e-9)


def test_derivatives():
    @ft.factor
    def algebra(entries):
        a = entries.reshape(3, 3)
        return np.linalg.solve(a, a[0]), np.linalg.det(a), np.linalg.cholesky(a @ a.T)[2]

    assert_derivatives_match(algebra, [np.array([0, 2, 1, 3, -1, 0.5, 1, 1, -2])], 1)


@pytest.mark.parametrize("entries", [[0, 1, 2, 0, 3, 5, 0, 1, 1], [1, 2, 3, 2, 4, 6, 3, 6, 9]])
def test_the_determinant_has_its_derivative_at_singular_matrices(entries):
    kind = ft.factor(lambda a: np.linalg.det(a.reshape(3, 3)) + a[0] - 2)
    assert_derivatives_match(kind, [np.array(entries, float)], 1)


def test_bad_matrices_are_refused():
    v = ft.Variables("v", ft.Vec2)
    with pytest.raises(ft.ShapeError, match=r"inv takes one square matrix.*\(2,\)"):
        ft.factor(_inverse)(v[0], noise=UNIT)
    graph = ft.Graph()
    graph.set(v[0], [1.0, -1.0])
    graph.add(ft.factor(lambda a: np.linalg.cholesky(np.diag(a)))(v[0], noise=UNIT))
    with pytest.raises(ft.NumericalError):
        ft.solve(graph)


def _inverse(a):
    return np.linalg.inv(a)


def _fragment(number):
    body = data_file(f"open3d/fragment_00{number}.ply").read_bytes().split(b"end_header\n", 1)[1]
    cloud = np.frombuffer(body, [("point", "<f8", 3), ("normal", "<f8", 3), ("colour", "u1", 3)])
    normals = cloud["normal"] / np.linalg.norm(cloud["normal"], axis=1, keepdims=True)
    return cloud["point"], np.eye(3) - 0.999 * normals[:, :, None] * normals[:, None, :]


def test_generalised_icp_on_real_scans_reaches_scipys_minimum():
    @ft.factor
    def gicp(pose: ft.SE3, point: ft.Vec3, target: ft.Vec3, own: ft.Mat, other: ft.Mat):
        rotation = pose.rotation.to_matrix()
        root = np.linalg.cholesky(other + rotation @ own @ rotation.T)
        return np.linalg.solve(root, pose @ point - target)

    points, spreads = _fragment(1)
    targets, target_spreads = _fragment(0)
    nodes = json.loads(data_file("open3d/refined_registration_optimized.json").read_text())["nodes"]
    poses = ft.SE3.from_matrix([np.reshape(node["pose"], (4, 4)).T for node in nodes])
    reference = poses[0].inverse() @ poses[1]
    distances, matches = KDTree(targets).query(reference @ points)
    near = distances < 0.03
    assert near.sum() > 1000
    data = points[near], targets[matches[near]], spreads[near], target_spreads[matches[near]]

    def residuals(numbers):
        point, target, own, other = data
        rotation = Rotation.from_rotvec(numbers[3:]).as_matrix()
        variances, axes = np.linalg.eigh(other + rotation @ own @ rotation.T)
        misses = point @ rotation.T + numbers[:3] - target
        return np.einsum("nij,nj,nkj,nk->ni", axes, variances**-0.5, axes, misses).ravel()

    start = reference.retract([0.1, -0.1, 0.05, 0.05, 0.03, -0.05])
    expected = least_squares(residuals, [*start.translation, *start.rotation.log()], ftol=1e-12)
    x = ft.Variables("x", ft.SE3)
    graph = ft.Graph()
    graph.set(x[0], start)
    graph.add(gicp(x[0], *data, noise=ft.Noise.sigma(0.01)))
    solution = ft.solve(graph)
    pose = solution[x[0]]
    assert solution.cost * 0.01**2 == pytest.approx(expected.cost, rel=1e-6)
    np.testing.assert_allclose([*pose.translation, *pose.rotation.log()], expected.x, atol=1e-5)
    assert np.linalg.norm(pose.local(reference)) < 0.02
