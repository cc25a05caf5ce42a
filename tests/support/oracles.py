"""Independent references that several test files use."""

import numpy as np
import pytest
from scipy.linalg import expm

import factree as ft
from factree.core.problem import Problem
from factree.linear.records import run_records
from factree.nonlinear.sparse_solver import SparseSolver, analyze_problem
from factree.nonlinear.timing import Stopwatch
from tests.support.places import DATA

GROUPS = [ft.SO2, ft.SE2, ft.SO3, ft.SE3, ft.Sim3]
ROTATION_PART = {
    ft.SO2: slice(0, 1),
    ft.SE2: slice(2, 3),
    ft.SO3: slice(0, 3),
    ft.SE3: slice(3, 6),
    ft.Sim3: slice(3, 6),
}
UNIT = ft.Noise.sigma(1.0)


def data_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in {DATA}; set FACTREE_DATA")
    return DATA / name


def tangent_with_angle(group, angle, rng):
    tangent = rng.normal(0, 0.7, group.dim)
    axis = tangent[ROTATION_PART[group]]
    axis *= angle / np.linalg.norm(axis)
    return tangent


def matrix_exp(group, tangent):
    """The group exponential, as the matrix exponential of the algebra's element."""
    w = tangent[ROTATION_PART[group]]
    size = group.point_size
    block = np.array([[0, -w[0]], [w[0], 0]]) if size == 2 else np.cross(np.eye(3), w)
    if group in (ft.SO2, ft.SO3):
        return expm(block)
    algebra = np.zeros((size + 1, size + 1))
    algebra[:size, :size] = block + (tangent[6] * np.eye(3) if group is ft.Sim3 else 0)
    algebra[:size, size] = tangent[:size]
    return expm(algebra)


def retract(value, step):
    return (
        value.retract(step)
        if isinstance(value, ft.Manifold)
        else value + step.reshape(np.shape(value))
    )


def flat(residual):
    return np.hstack(residual) if isinstance(residual, tuple | list) else np.ravel(residual)


def finite_differences(function, values, dims, step=1e-6):
    """The Jacobian of `function(*values)` by the first len(dims) values, on plain numbers."""
    columns = []
    for slot, dim in enumerate(dims):
        for direction in step * np.eye(dim):
            ahead, behind = (
                flat(function(*values[:slot], retract(values[slot], d), *values[slot + 1 :]))
                for d in (direction, -direction)
            )
            columns.append((ahead - behind) / (2 * step))
    return np.column_stack(columns)


def type_of(value):
    if isinstance(value, ft.Manifold):
        return type(value)
    return ft.Vec(len(value)) if np.ndim(value) else ft.Scalar


def compiled_record(kind, values, variable_count, noise=UNIT, loss=None):
    """The cost and the matrix [J r]' [J r] that the solver gets for one factor."""
    graph = ft.Graph()
    keys = []
    for slot, value in enumerate(values[:variable_count]):
        keys.append(ft.Variables(f"v{slot}", type_of(value))[0])
        graph.set(keys[-1], value)
    graph.add(kind(*keys, *values[variable_count:], noise=noise, loss=loss))
    problem = Problem.of(graph)
    system = SparseSolver(problem, analyze_problem(problem, 1), problem.values, Stopwatch(""))
    cost = system.linearize()
    records = system.cholesky.records
    size = sum(key.family.space.dim for key in keys) + 1
    matrix = np.zeros((size, size))
    matrix[np.tril_indices(size)] = run_records(records.shapes, records.values, 0)[0]
    return cost, matrix + np.tril(matrix, -1).T


def assert_derivatives_match(kind, values, variable_count, seed=0):
    """Compare the compiled record with finite differences, under a random full noise model."""
    residual = flat(kind.function(*values))
    dims = [ft.Variables("v", type_of(value)).space.dim for value in values[:variable_count]]
    root = np.eye(len(residual)) + np.triu(np.random.default_rng(seed).random((len(residual),) * 2))
    expected = root @ np.column_stack([finite_differences(kind.function, values, dims), residual])
    cost, record = compiled_record(kind, values, variable_count, ft.Noise.sqrt_information(root))
    square = expected.T @ expected
    np.testing.assert_allclose(record, square, atol=2e-7 * max(1, abs(square).max()))
    assert cost == pytest.approx(square[-1, -1] / 2, rel=1e-9, abs=1e-20)


class Loop:
    """A noisy loop with chords, and the same problem as a plain function of its poses."""

    def __init__(self, group, count=9, seed=0):
        rng = np.random.default_rng(seed)
        self.group = group
        self.x = ft.Variables("x", group)
        self.graph = ft.Graph()
        self.truth = group.exp(rng.normal(0, 0.8, (count, group.dim)))
        self.a = np.concatenate([np.arange(count), rng.integers(count, size=count)])
        self.b = np.concatenate([(np.arange(count) + 1) % count, rng.integers(count, size=count)])
        self.sigmas = rng.uniform(0.02, 0.1, (2 * count, group.dim))
        exact = self.truth[self.a].inverse() @ self.truth[self.b]
        self.measured = exact.retract(rng.normal(0, self.sigmas))
        self.all = self.x[0:count]
        self.graph.set(self.all, self.truth.retract(rng.normal(0, 0.1, (count, group.dim))))
        self.graph.add(
            ft.between(
                self.x[self.a], self.x[self.b], self.measured, noise=ft.Noise.sigma(self.sigmas)
            )
        )

    def residuals(self, poses):
        errors = self.measured.inverse() @ poses[self.a].inverse() @ poses[self.b]
        return (errors.log() / self.sigmas).ravel()

    def around(self, poses):
        """The residuals as a function of steps of all poses but the first."""
        dim = self.group.dim
        return lambda step: self.residuals(
            poses.retract(np.append(np.zeros(dim), step).reshape(-1, dim))
        )
