"""Every built-in factor's compiled derivatives against finite differences."""

import numpy as np
import pytest

import factree as ft
from factree.factors import g2o, landmarks
from tests.support.oracles import (
    GROUPS,
    UNIT,
    assert_derivatives_match,
    compiled_record,
    tangent_with_angle,
)

ERROR_ANGLES = [0.0, 1e-9, 1e-4, 0.02, 0.1, 1.0, np.pi - 1e-4]


def random(group, rng):
    return group.exp(rng.normal(size=group.dim))


@pytest.mark.parametrize("angle", ERROR_ANGLES)
@pytest.mark.parametrize(
    ("kind", "group"),
    [*((ft.between, group) for group in GROUPS), (g2o.edge_se2, ft.SE2), (g2o.edge_se3, ft.SE3)],
)
def test_relative_poses(kind, group, angle):
    rng = np.random.default_rng(1)
    error = group.exp(tangent_with_angle(group, angle, rng))
    half_turn = group.exp(tangent_with_angle(group, np.pi, rng))
    for a, measured in [
        (random(group, rng), random(group, rng)),
        (group.identity(),) * 2,
        (half_turn,) * 2,
    ]:
        assert_derivatives_match(kind, [a, a @ measured @ error, measured], 2)


@pytest.mark.parametrize("group", GROUPS)
def test_between_is_as_documented_and_finite_at_a_half_turn(group):
    rng = np.random.default_rng(2)
    a, b, z = (random(group, rng) for _ in range(3))
    np.testing.assert_allclose(ft.between.function(a, b, z), (z.inverse() @ a.inverse() @ b).log())
    tangent = tangent_with_angle(group, np.pi, rng)
    records = [
        compiled_record(ft.prior, [group.exp(tangent * scale), group.identity()], 1)[1]
        for scale in (1 - 1e-15, 1 - 1e-8)
    ]
    np.testing.assert_allclose(*records, atol=1e-6)


@pytest.mark.parametrize("angle", ERROR_ANGLES)
def test_priors(angle):
    rng = np.random.default_rng(3)
    for kind, group in [*((ft.prior, group) for group in GROUPS), (g2o.prior_se2, ft.SE2)]:
        measured = random(group, rng)
        assert_derivatives_match(
            kind, [measured.retract(tangent_with_angle(group, angle, rng)), measured], 1
        )
    measured = random(ft.SE3, rng)
    offset = random(ft.SE3, rng)
    pose = measured.retract(tangent_with_angle(ft.SE3, angle, rng)) @ offset.inverse()
    assert_derivatives_match(g2o.prior_se3, [pose, measured, offset], 1)
    direction = ft.Unit3.from_vector([1, 2, -3])
    assert_derivatives_match(ft.prior, [direction.retract([min(angle, 3.1), 0]), direction], 1)


def test_vectors_and_scalars():
    for a, b, z in ([1.0, 2.5, 0.5], np.random.default_rng(4).normal(size=(3, 4))):
        assert_derivatives_match(ft.between, [a, b, z], 2)
        assert_derivatives_match(ft.prior, [a, z], 1)
        np.testing.assert_allclose(ft.between.function(a, b, z), b - a - z)


@pytest.mark.parametrize("angle", ERROR_ANGLES)
@pytest.mark.parametrize("bearing", [0.0, 1.0, np.pi])
def test_planar_landmarks(angle, bearing):
    pose = ft.SE2.from_xytheta([1, -2, 0.4])
    point = pose @ (3 * np.array([np.cos(bearing), np.sin(bearing)]))
    residual = landmarks.bearing_range_2d.function(pose, point, bearing - angle, 2.5)
    np.testing.assert_allclose(residual, [angle, 0.5], atol=1e-12)
    assert_derivatives_match(landmarks.bearing_2d, [pose, point, bearing - angle], 2)
    assert_derivatives_match(landmarks.bearing_range_2d, [pose, point, bearing - angle, 2.5], 2)
    assert_derivatives_match(g2o.point_2d, [pose, point, np.ones(2)], 2)
    assert_derivatives_match(ft.position, [pose, point], 1)


@pytest.mark.parametrize("angle", [*ERROR_ANGLES[:-1], 3.1])
def test_spatial_landmarks(angle):
    rng = np.random.default_rng(5)
    pose = random(ft.SE3, rng)
    other = random(ft.SE3, rng)
    measured = ft.Unit3.from_vector([1, 2, 2])
    point = pose @ (4 * measured.retract([0, angle]).vector)
    residual = np.hstack(landmarks.bearing_range_3d.function(pose, point, measured, 3.0))
    np.testing.assert_allclose(residual, [0, angle, 1], atol=1e-12)
    assert_derivatives_match(landmarks.bearing_3d, [pose, point, measured], 2)
    assert_derivatives_match(landmarks.bearing_range_3d, [pose, point, measured, 3.0], 2)
    assert_derivatives_match(g2o.point_3d, [pose, point, np.ones(3), other], 2)
    assert_derivatives_match(ft.range, [pose, point, 2.0], 2)
    assert_derivatives_match(ft.range, [pose, other, 2.0], 2)
    assert_derivatives_match(ft.position, [pose, point], 1)


def test_range_is_finite_where_the_places_coincide():
    cost, record = compiled_record(ft.range, [ft.SE2.identity(), np.zeros(2), 2.0], 2)
    assert cost == 2
    assert np.isfinite(record).all()


WEIGHTS = {
    ft.Huber: lambda s, k: min(1, k / np.sqrt(s)),
    ft.Cauchy: lambda s, k: 1 / (1 + s / k**2),
    ft.Tukey: lambda s, k: max(0, 1 - s / k**2) ** 2,
    ft.GemanMcClure: lambda s, k: (k**2 / (k**2 + s)) ** 2,
    ft.DCS: lambda s, k: min(1, 2 * k / (k + s)) ** 2,
}


@pytest.mark.parametrize("loss", WEIGHTS)
@pytest.mark.parametrize("length", [1e-9, 0.5, 1.5, 1.6, 40.0])
def test_losses_have_the_textbook_weight_and_its_integral(loss, length):
    from scipy.integrate import quad

    cost, record = compiled_record(ft.prior, [length, 0.0], 1, UNIT, loss(1.5))
    assert record[0, 0] == pytest.approx(WEIGHTS[loss](length**2, 1.5), abs=1e-12)
    kinks = [k for k in (1.5, 2.25) if k < length**2]
    assert 2 * cost == pytest.approx(
        quad(WEIGHTS[loss], 0, length**2, (1.5,), points=kinks or None)[0]
    )
