"""One value takes compiled code, and a short array NumPy's arithmetic. They must agree."""

import numpy as np
import pytest

import factree as ft
from factree.autodiff.bulk import LEAST_BULK_COUNT


@pytest.mark.parametrize("group", [ft.SO2, ft.SE2, ft.SO3, ft.SE3, ft.Sim3])
@pytest.mark.parametrize("size", [0, 1e-9, 0.05, 1, 1e4])
def test_one_value_gives_what_an_array_does(group, size):
    random = np.random.default_rng(0)
    tangents = size * random.normal(size=(4, group.dim))
    tangents[:, 6:] = np.tanh(tangents[:, 6:])  # a similarity's scale
    points = random.normal(size=(4, group.point_size))

    def results(tangent, point):
        a = group.exp(tangent)
        values = a, a.inverse(), a @ a, group.from_matrix(a.to_matrix())
        return [*(value.params for value in values), a.log(), a.to_matrix(), a @ point]

    expected = results(tangents, points)
    for row in range(4):
        for found, right in zip(results(tangents[row], points[row]), expected, strict=True):
            assert found.shape == right[row].shape
            np.testing.assert_allclose(
                found, right[row], rtol=1e-9, atol=1e-14 * size**2 + 1e-14 * size
            )


def test_what_the_compiled_code_does_not_take_goes_the_general_way():
    pose = ft.SE3.exp([1.0, 2.0, 3.0, 0.1, 0.2, 0.3])
    matrix = pose.to_matrix()
    for same in (np.asfortranarray(matrix), matrix.astype(np.float32), matrix.astype(">f8")):
        np.testing.assert_allclose(ft.SE3.from_matrix(same).params, pose.params, atol=1e-6)
    turns = ft.SE3.from_parts(translation=[1.0, 0.0, 0.0], rotation=ft.SO3.identity(5))
    assert (turns @ pose).shape == turns.inverse().shape == turns.log().shape[:1] == (5,)
    with pytest.raises(ft.InvalidValueError, match="transposed"):
        ft.SE3.from_matrix(matrix.T.copy())
    with pytest.raises(ft.InvalidValueError, match="reflection"):
        ft.SE3.from_matrix(np.diag([1.0, 1.0, -1.0, 1.0]))


@pytest.mark.parametrize("group", [ft.SO3, ft.SE3, ft.Sim3])
@pytest.mark.parametrize("shape", [(), (3,), (LEAST_BULK_COUNT,)])
def test_predicting_at_constant_velocity_does_not_blow_up(group, shape):
    tangent = 0.02 * np.random.default_rng(0).normal(size=(*shape, group.dim))
    before = group.identity(shape)
    now = step = group.exp(tangent)
    for _ in range(99):
        before, now = now, now @ (before.inverse() @ now)
    expected = np.linalg.matrix_power(step.to_matrix(), 100)
    np.testing.assert_allclose(now.to_matrix(), expected, rtol=1e-8, atol=1e-8)


def test_composing_does_not_hide_a_quaternion_that_is_no_rotation():
    product = ft.SO3([0.0, 0.0, 0.0, 1.001]) @ ft.SO3.identity()
    with pytest.raises(ft.InvalidValueError, match="length is not 1"):
        ft.Graph().set(ft.Variables("r", ft.SO3)[0], product)
