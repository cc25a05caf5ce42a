"""Equalities and bounds in a smoother, against dense solutions of their optimality conditions."""

import pickle

import numpy as np
import pytest
from scipy.optimize import lsq_linear, minimize

import factree as ft
from tests.support.driving import close, point, s, x

sigma = ft.Noise.sigma


@ft.factor
def rod(a: ft.Vec2, b: ft.Vec2, length: ft.Scalar):
    return (b - a) @ (b - a) - length**2


@pytest.mark.parametrize("lag", [None, 2])
@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-4, 0), (1e3, 1e7)])
def test_exact_dynamics_make_a_straight_line_fit(unit, origin, lag):
    speed = ft.Variables("speed", ft.Scalar)[0]
    measured = origin + unit * np.random.default_rng(0).normal(2 * np.arange(200), 1)
    smoother = ft.Smoother(lag_steps=lag)
    smoother.set(speed, 0.0, permanent=True)
    for k, value in enumerate(measured):
        smoother.set(s[k], value)
        smoother.add(ft.prior(s[k], value, noise=sigma(unit)))
        if k:
            smoother.add(advance(s[k - 1], s[k], speed, constraint="=="))
        smoother.update()
    (slope, start), covariance = np.polyfit(
        np.arange(200), (measured - origin) / unit, 1, cov="unscaled"
    )
    close(smoother[speed] / unit, slope, 1e-6)
    close((smoother[s[199]] - origin) / unit, start + 199 * slope, 1e-5)
    close(smoother.covariance(speed) / unit**2 / covariance[0, 0], 1, 1e-5)


@ft.factor
def advance(before: ft.Scalar, after: ft.Scalar, speed: ft.Scalar):
    return after - before - speed


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
@pytest.mark.parametrize("options", [{}, {"relinearize_threshold": 0.1}])
def test_a_chain_of_rods_matches_slsqp(unit, options):
    rng = np.random.default_rng(1)
    angles = rng.normal(0, 0.5, 8).cumsum()
    measured = rng.normal(np.c_[np.cos(angles), np.sin(angles)].cumsum(axis=0), 0.1)
    smoother = ft.Smoother(**options)
    for k, place in enumerate(measured * unit):
        smoother.set(point[k], place)
        smoother.add(ft.prior(point[k], place, noise=sigma(0.1 * unit)))
        if k:
            smoother.add(rod(point[k - 1], point[k], unit, constraint="=="))
        smoother.update()
        smoother = pickle.loads(pickle.dumps(smoother))
    right = minimize(
        lambda flat: ((flat - measured.ravel()) ** 2).sum() / 0.02,
        measured.ravel(),
        constraints={
            "type": "eq",
            "fun": lambda flat: (np.diff(flat.reshape(-1, 2), axis=0) ** 2).sum(axis=1) - 1,
        },
        tol=1e-12,
    )
    found = smoother[point[0:8]] / unit
    close(np.linalg.norm(np.diff(found, axis=0), axis=1), 1, 1e-7)
    close(found.ravel(), right.x, 1e-3)
    close(smoother.cost, right.fun, 1e-3)
    close(ft.solve(smoother.graph()).cost, right.fun, 1e-6)


def test_a_constraint_holds_against_much_tighter_measurements_that_come_later():
    smoother = ft.Smoother()
    smoother.set(s[0:2], [0.0, 0.0])
    smoother.add(ft.between(s[0], s[1], 1.0, constraint="=="))
    smoother.add(ft.prior(s[0], 0.0, noise=sigma(1e3)))
    smoother.update()
    smoother.add(ft.prior(s[0:2], [0.0, 1 + 2e-6], noise=sigma(1e-6)))
    smoother.update()
    close(smoother[s[0:2]], [1e-6, 1 + 1e-6], 1e-12)


def test_a_pose_can_be_constrained():
    smoother = ft.Smoother()
    smoother.set(x[0], [0, 0, 0])
    smoother.add(ft.prior(x[0], [0, 0, 0.5], noise=sigma(1.0)))
    handle = smoother.add(ft.position(x[0], [1.0, 2.0], constraint="=="))
    smoother.update()
    close(smoother[x[0]].translation, [1, 2], 1e-7)
    close(smoother.residuals(handle), 0, 1e-7)
    smoother.remove(handle)
    smoother.update()
    close(smoother[x[0]].params, [0, 0, 0.5], 0.05)


def test_constraints_that_conflict_fail_the_update():
    smoother = ft.Smoother()
    smoother.set(s[0], 0.0)
    smoother.add(ft.prior(s[0], 0.0, noise=sigma(1.0)))
    smoother.add(ft.prior(s[0], 1.0, constraint="=="))
    smoother.update()
    before = smoother[s[0]]
    smoother.add(ft.prior(s[0], 1.5, constraint="=="))
    with pytest.raises(ft.NumericalError, match=r"prior == 0 on s\[0\] cannot be met"):
        smoother.update()
    smoother.bound(s[0], upper=0.5)
    with pytest.raises(ft.NumericalError, match="cannot be met"):
        smoother.update()
    smoother.update()
    close(smoother[s[0]], before)


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
@pytest.mark.parametrize("seed", range(8))
def test_bounded_chains_match_scipy_after_every_update(seed, solver):
    rng = np.random.default_rng(seed)
    unit = 10 ** rng.uniform(-4, 4)
    smoother = ft.Smoother(linear_solver=solver, propagate_threshold=0)
    rows = []
    lower, upper = np.full((2, 25), [[-0.5], [0.7]])
    for k in range(25):
        smoother.set(s[k], unit * rng.normal(0, 3))
        smoother.bound(s[k], unit * lower[k], unit * upper[k])
        pairs = [(None, k), *([(k - 1, k), (rng.integers(k), k)] if k else [])]
        for a, b in pairs:
            value = rng.normal()
            noise = sigma(unit * (deviation := rng.uniform(0.1, 1)))
            own = (ft.prior, s[b]) if a is None else (ft.between, s[a], s[b])
            smoother.add(own[0](*own[1:], unit * value, noise=noise))
            row = np.eye(26)[b] + value * np.eye(26)[25] - (0 if a is None else np.eye(26)[a])
            rows.append(row / deviation)
        changed = rng.integers(k + 1)
        upper[changed] = rng.choice([np.inf, 0.0, 0.7])
        smoother.bound(s[changed], upper=unit * upper[changed])
        smoother.update()
        smoother = pickle.loads(pickle.dumps(smoother)) if k % 5 == 0 else smoother
        system = np.array(rows)
        bounds = lower[: k + 1], upper[: k + 1]
        right = lsq_linear(system[:, : k + 1], system[:, 25], bounds, method="bvls", tol=1e-14)
        close(smoother[s[0 : k + 1]] / unit, right.x, 1e-6)
    assert ((smoother.covariance(s[0:25])[:, 0, 0] == 0) == (right.active_mask != 0)).all()


@ft.factor
def root(level: ft.Scalar, measured: ft.Scalar):
    return np.sqrt(level + 0.01) - measured


def test_no_residual_is_evaluated_outside_the_bounds_of_a_long_run():
    smoother = ft.Smoother(lag_steps=5)
    for k, measured in enumerate(np.sin(np.arange(100) / 5)):
        smoother.set(s[k], -3.0)
        smoother.bound(s[k], lower=0)
        smoother.add(root(s[k], measured, noise=sigma(0.01)))
        if k:
            smoother.add(ft.between(s[k - 1], s[k], 0.0, noise=sigma(10.0)))
        smoother.update()
        close(smoother[s[k]], max(max(measured, 0) ** 2 - 0.01, 0), 5e-3)


def test_bounds_and_equalities_act_together():
    smoother = ft.Smoother()
    smoother.set(s[0:3], [0.0, 0.0, 0.0])
    smoother.bound(s[0:3], lower=0)
    smoother.add(ft.linear_factor({s[k]: 1.0 for k in range(3)}, 1.0, noise=sigma(1e3)))
    smoother.add(total(s[0], s[1], s[2], constraint="=="))
    handle = smoother.add(ft.prior(s[0:3], [0.9, 0.5, -0.4], noise=sigma(0.1)))
    smoother.update()
    close(smoother[s[0:3]], [0.7, 0.3, 0], 1e-8)
    smoother.replace(handle, ft.prior(s[0:3], [-1.0, 0.5, 0.7], noise=sigma(0.1)))
    smoother.update()
    close(smoother[s[0:3]], [0, 0.4, 0.6], 1e-8)


@ft.factor
def total(a: ft.Scalar, b: ft.Scalar, c: ft.Scalar):
    return a + b + c - 1


def test_what_a_smoother_cannot_take_is_refused_by_name():
    smoother = ft.Smoother()
    smoother.set(s[0], 2.0)
    smoother.fix(s[0])
    smoother.bound(s[0], upper=1)
    with pytest.raises(ft.InvalidValueError, match=r"s\[0\] is fixed at \[2.0\], outside"):
        smoother.update()
    with pytest.raises(ft.InvalidValueError, match="no inequality"):
        smoother.add(ft.prior(s[0], 0.0, constraint="<="))
    with pytest.raises(ft.InvalidValueError, match="robust smoother takes no constraints"):
        ft.Smoother(robust=True).add(ft.prior(s[0], 0.0, constraint="=="))


@ft.factor
def unit_length(place: ft.Vec2):
    return place @ place - 1


@pytest.mark.parametrize("measured", [[0, 1], [0.5, 0.5], [0, 5]])
def test_a_guess_far_round_a_curved_constraint_is_followed_to_the_optimum(measured, tmp_path):
    smoother = ft.Smoother()
    smoother.set(point[0], [1, 0])
    smoother.add(ft.prior(point[0], measured, noise=sigma(0.01)))
    smoother.add(unit_length(point[0], constraint="=="))
    smoother.update()
    ft.save(tmp_path / "run.ft", smoother)
    loaded = ft.load(tmp_path / "run.ft", factors=[unit_length])
    for each in (smoother, loaded):
        each.update()
    close(smoother[point[0]], measured / np.linalg.norm(measured), 1e-3)
    assert np.array_equal(loaded[point[0]], smoother[point[0]])


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_variables_that_only_constraints_reach_take_their_scale_from_those(unit):
    hidden = ft.Variables("hidden", ft.Scalar)
    smoother = ft.Smoother()
    for family in (s, hidden):
        smoother.set(family[0:2], [0.0, 0.0])
    smoother.add(ft.prior(s[0:2], [0, 5 * unit], noise=sigma(0.01 * unit)))
    smoother.add(ft.between(hidden[0:2], s[0:2], 0.0, constraint="=="))
    smoother.add(ft.between(hidden[0], hidden[1], unit, constraint="=="))
    smoother.update()
    close(smoother[s[0:2]] / unit, [2, 3], 1e-7)


def test_a_stiff_chain_comes_off_its_bound():
    measured = np.r_[np.full(30, 1.5), np.full(30, -1.0)]
    smoother = ft.Smoother()
    for k, value in enumerate(measured):
        smoother.set(s[k], value)
        smoother.bound(s[k], 0, 0.6)
        smoother.add(ft.prior(s[k], value, noise=sigma(1.0)))
        if k:
            smoother.add(ft.between(s[k - 1], s[k], 0.0, noise=sigma(1e-3)))
        smoother.update()
    close(smoother[s[0:60]], measured.mean(), 1e-3)
