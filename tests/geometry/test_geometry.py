import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import factree as ft
from tests.support.oracles import GROUPS, matrix_exp, tangent_with_angle

ANGLES = [0.0, 1e-12, 1e-6, 0.0199, 0.0201, 0.099, 0.101, 1.0, 3.0, np.pi - 1e-7]


def close(actual, expected, tolerance=1e-12):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("angle", ANGLES)
def test_exp_is_the_matrix_exponential_and_log_undoes_it(group, angle):
    tangent = tangent_with_angle(group, angle, np.random.default_rng(1))
    for growth in (0.0, 1e-9, 0.05, 0.11, -1.5) if group is ft.Sim3 else (None,):
        tangent[6:] = growth
        close(group.exp(tangent).to_matrix(), matrix_exp(group, tangent))
        close(group.exp(tangent).log(), tangent)
        close(group.exp([tangent] * 2).log(), [tangent] * 2)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (0,)])
def test_group_laws_match_matrices(group, shape):
    rng = np.random.default_rng(2)
    a, b = (group.exp(rng.normal(size=(*shape, group.dim))) for _ in range(2))
    assert a.shape == shape
    close((a @ b).to_matrix(), a.to_matrix() @ b.to_matrix())
    close(a.inverse().to_matrix(), np.linalg.inv(a.to_matrix()), 1e-11)
    close(group.from_matrix(a.to_matrix()).to_matrix(), a.to_matrix())
    close(a.retract(a.local(b)).to_matrix(), b.to_matrix(), 1e-11)
    close((group.identity() @ a).params, a.params)
    size = group.point_size
    points = rng.normal(size=(*shape, size))
    matrix = a.to_matrix()
    offset = matrix[..., :size, size] if matrix.shape[-1] > size else 0
    close(a @ points, np.einsum("...ij,...j", matrix[..., :size, :size], points) + offset)


@pytest.mark.parametrize("group", GROUPS)
def test_long_arrays_give_what_single_values_give(group):
    tangents = np.random.default_rng(0).normal(size=(2, 90, group.dim))
    tangents[0, :30] *= np.logspace(-12, 0, 30)[:, np.newaxis]
    a = group.exp(tangents)
    points = tangents[0, :, :1] * np.arange(1, group.point_size + 1)
    singles = [[group.exp(tangent) for tangent in row] for row in tangents]
    for operation in (
        lambda value, k: value.params,
        lambda value, k: value.log(),
        lambda value, k: value.inverse().to_matrix(),
        lambda value, k: value @ points[k],
        lambda value, k: (singles[1][5] @ value @ a[0, ::-1][k]).params,
        lambda value, k: group.from_matrix(value.to_matrix()).params,
    ):
        expected = [[operation(value, k) for k, value in enumerate(row)] for row in singles]
        np.testing.assert_allclose(operation(a, slice(None)), expected, rtol=1e-12, atol=1e-12)


def test_a_bad_value_in_a_long_array_is_named():
    turns = np.tile(np.eye(3), (100, 1, 1))
    turns[70, 0, 0] = -1
    with pytest.raises(ft.InvalidValueError, match="index 70 is no rotation: it is a reflection"):
        ft.SO3.from_matrix(turns)
    with pytest.raises(ft.ShapeError, match="do not match"):
        ft.SE3.identity(100) @ ft.SE3.identity(99)


def test_rotations_convert_as_scipy_does():
    half_turns = Rotation.from_rotvec(np.pi * np.vstack([np.eye(3), [[0.6, 0, 0.8]]]))
    locked = Rotation.from_euler("xyz", [[0.3, np.pi / 2, 1], [0.3, -np.pi / 2, 1]])
    theirs = Rotation.concatenate([Rotation.random(50, random_state=3), half_turns, locked])
    ours = ft.SO3.from_scipy(theirs)
    for rotation in (
        ours,
        ft.SO3.from_matrix(theirs.as_matrix()),
        ft.SO3.from_wxyz(np.roll(theirs.as_quat(), 1, axis=1)),
        ft.SO3.from_rpy(ours.to_rpy()),
        ft.SO3.exp(ours.log()),
    ):
        close(rotation.to_scipy().as_matrix(), theirs.as_matrix())
    close(ours[:50].to_rpy(), theirs[:50].as_euler("xyz"))
    close(ours.to_wxyz(), np.roll(theirs.as_quat(), 1, axis=1))


def test_poses_convert_as_scipy_does():
    transforms = pytest.importorskip("scipy", "1.16").spatial.transform
    theirs = transforms.RigidTransform.from_exp_coords(np.random.default_rng(4).normal(size=(9, 6)))
    ours = ft.SE3.from_scipy(theirs)
    close(ours.to_matrix(), theirs.as_matrix())
    close(ours.to_scipy().as_matrix(), theirs.as_matrix())
    close(ft.SE3.from_xyz_wxyz(ours.to_xyz_wxyz()).to_xyz_xyzw(), ours.to_xyz_xyzw())


def test_a_rounded_matrix_gives_the_nearest_rotation():
    rounded = Rotation.random(20, random_state=5).as_matrix().round(3)
    left, _, right = np.linalg.svd(rounded)
    close(ft.SO3.from_matrix(rounded).to_matrix(), left @ right, 1e-11)


def test_planar_poses_keep_their_numbers_and_wrap_angles():
    poses = ft.SE2.from_xytheta([[0.1, 0.2, 0.3], [1, 2, 7.0]])
    assert poses.to_xytheta()[0].tolist() == [0.1, 0.2, 0.3]
    assert poses[1].angle == pytest.approx(7 - 2 * np.pi)
    assert [pose.x for pose in poses] == [0.1, 1]
    close(ft.SE2.stack(list(poses)).params, poses.params)


@pytest.mark.parametrize("vector", [[0, 0, 1], [0, 0, -1], [1, 0, 0], [3, -1, 1e-9], [1, 2, -3]])
@pytest.mark.parametrize("angle", [0, 1e-8, 0.5, 3.1])
def test_a_direction_moves_by_the_length_of_its_step(vector, angle):
    start = ft.Unit3.from_vector(vector)
    step = angle * np.array([0.6, -0.8])
    frame = np.column_stack([start.basis(), start.vector])
    close(frame.T @ frame, np.eye(3))
    turn = Rotation.from_rotvec(np.cross(start.vector, start.basis() @ step))
    close(start.retract(step).vector, turn.apply(start.vector))
    close(start.local(start.retract(step)), step)
    assert np.linalg.norm(start.local(ft.Unit3(-start.vector))) == pytest.approx(np.pi)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (
            lambda: ft.SO3.from_matrix([np.eye(3), 2 * np.eye(3)]),
            ft.InvalidValueError,
            "index 1 is no rotation",
        ),
        (lambda: ft.SO3.from_matrix(np.diag([1, 1, -1])), ft.InvalidValueError, "reflection"),
        (lambda: ft.SO2.from_matrix([[np.nan, 0], [0, 1]]), ft.InvalidValueError, "no rotation"),
        (lambda: ft.SO3.from_xyzw([0, 0, 0, 0]), ft.InvalidValueError, "length"),
        (
            lambda: ft.SE3.from_matrix(ft.SE3.exp(np.ones(6)).to_matrix().T),
            ft.InvalidValueError,
            "transposed",
        ),
        (lambda: ft.SE2.from_xytheta([1, 2]), ft.ShapeError, r"\(\.\.\., 3\)"),
        (lambda: ft.SE2.from_xytheta([[1, 2, 3], [1]]), ft.ShapeError, "different lengths"),
        (lambda: ft.SE2.from_xytheta("123"), ft.VariableTypeError, "real numbers"),
        (lambda: ft.SE2.identity() @ ft.SE3.identity(), ft.VariableTypeError, "SE2 @ SE3"),
        (lambda: ft.SE2.identity(2) @ ft.SE2.identity(3), ft.ShapeError, "do not match"),
        (lambda: ft.Unit3.from_vector([0, 0, 0]), ft.InvalidValueError, "no direction"),
        (
            lambda: ft.Sim3.from_parts(translation=[0, 0, 0], rotation=ft.SO3.identity(), scale=-1),
            ft.InvalidValueError,
            "positive",
        ),
    ],
)
def test_bad_input_is_named(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_plane_moves_with_its_points():
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(9, 4))
    points = rng.normal(size=(9, 3))
    planes = ft.Plane.from_coefficients(coefficients)
    poses = ft.SE3.exp(rng.normal(size=(9, 6)))
    values = (coefficients[:, :3] * points).sum(axis=1) + coefficients[:, 3]
    expected = values / np.linalg.norm(coefficients[:, :3], axis=1)
    np.testing.assert_allclose(planes.distance(points), expected)
    np.testing.assert_allclose((poses @ planes).distance(poses @ points), expected)
    steps = rng.normal(0, 0.5, (9, 3))
    np.testing.assert_allclose(planes.local(planes.retract(steps)), steps)
    with pytest.raises(ft.InvalidValueError, match="no normal"):
        ft.Plane.from_coefficients([0, 0, 0, 1])
