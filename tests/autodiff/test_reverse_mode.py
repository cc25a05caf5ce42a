"""Reverse mode, which wide factors with few outputs get."""

import functools
import operator

import numpy as np
import pytest

import factree as ft
from factree.autodiff import derivatives, expr
from factree.autodiff.scalars import stack
from factree.core.residual import call_traced, flatten
from tests.autodiff.test_tracing import FUNCTIONS
from tests.support.oracles import UNIT, assert_derivatives_match, finite_differences


def _branches(x):
    root = np.sqrt(x[0]) * x[1]  # NaN where neither of its uses is taken
    inner = ft.where(x[1] > 0, np.log(x[1]) * x[2], x[0])
    return (
        ft.where(x[0] > 1, root, x[2]) + ft.where(x[0] > 0.1, root * root, x[1]),
        ft.where(x[2] > 0, inner, ft.where(x[2] < -0.5, 1 / x[2], 3.0)),
        x[0],
        2.0,
    )


@pytest.mark.parametrize(
    ("function", "point"),
    [
        *((function, [0.3, 0.5, 0.7]) for function in FUNCTIONS.values()),
        *((_branches, point) for point in np.random.default_rng(0).normal(size=(16, 3))),
    ],
)
def test_it_matches_finite_differences_and_keeps_nan_on_its_side(function, point):
    inputs = expr.Tape().inputs(0, 3)
    seeds = {node.index: {k: 1.0} for k, node in enumerate(inputs)}
    with np.errstate(all="ignore"):
        outputs = flatten(call_traced(function, [stack(inputs)], ""), "")
        expected = finite_differences(function, [np.array(point)], [3])
    slopes = [
        row.get(k, 0.0) for row in derivatives.reverse_gradients(outputs, seeds) for k in range(3)
    ]
    values = {node.index: float(value) for node, value in zip(inputs, point, strict=True)}
    found = derivatives.substitute(slopes, values)
    np.testing.assert_allclose(found, expected.ravel(), rtol=1e-6, atol=1e-6, equal_nan=False)


@ft.factor
def loop(*poses):
    return functools.reduce(operator.matmul, poses).log()


def test_the_operations_of_a_chain_grow_linearly():
    def count(length):
        poses = ft.Variables("x", ft.SE3)[0:length]
        rows = loop(*poses, noise=UNIT).form.residual.fresh().jacobian([False] * length)
        return len(list(expr.walk(entry for row in rows for entry in row)))

    assert count(30) < 2.1 * count(15)


def test_a_compiled_chain():
    poses = ft.SE2.exp(np.random.default_rng(0).normal(size=(40, 3)))
    assert_derivatives_match(loop, list(poses), 40)
