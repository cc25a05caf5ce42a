"""NIST's certified nonlinear regressions, each from its two starts."""

import re

import numpy as np
import pytest
from numpy import arctan, cos, exp, pi, sin

import factree as ft
from tests.support.oracles import UNIT, data_file


def _rational(b, x, degree):
    above = sum(b[k] * x**k for k in range(degree + 1))
    return above / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))


def _waves(b, x):
    periods = (12, b[1], b[2]), b[3:6], b[6:9]
    return b[0] + sum(c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in periods)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _waves,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": lambda b, x: (
        b[0] * exp(-b[1] * x) + sum(h * exp(-((x - c) ** 2) / w**2) for h, c, w in (b[2:5], b[5:8]))
    ),
    "Hahn1 Thurber": lambda b, x: _rational(b, x, 3),
    "Kirby2": lambda b, x: _rational(b, x, 2),
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: b[::2] @ exp(-b[1::2] * x),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1:3] @ exp(-x * b[3:]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, time, heat: b[0] - b[1] * time * exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}


def _fits(name, model):
    text = data_file(f"nist/{name}.dat").read_text()
    table = np.loadtxt(re.findall(r"^\s*b\d+ =(.*)", text, re.MULTILINE))
    data = np.loadtxt(text.splitlines()[60:])

    @ft.factor
    def misfit(b: ft.Vec, predictors: ft.Vec, response: ft.Scalar):
        return model(b, *predictors) - response

    for start in table.T[:2]:
        b = ft.Variables(name, ft.Vec(len(start)))[0]
        graph = ft.Graph()
        graph.set(b, start)
        graph.add(
            misfit(
                b, data[:, 1:], np.log(data[:, 0]) if name == "Nelson" else data[:, 0], noise=UNIT
            )
        )
        yield graph, b, table[:, 2], table[:, 3]


@pytest.fixture(scope="module")
def fits():
    return [
        fit
        for names, model in MODELS.items()
        for name in names.split()
        for fit in _fits(name, model)
    ]


def digits(found, certified):
    return -np.log10(max(abs(found / certified - 1).max(), 1e-11))


def test_the_defaults_reach_four_digits_or_say_that_they_did_not(fits):
    solutions = [(ft.solve(graph), b, values) for graph, b, values, _ in fits]
    reached = [digits(solution[b], values) >= 4 for solution, b, values in solutions]
    assert len(reached) == 54
    assert sum(reached) >= 50
    assert reached == [solution.converged for solution, _, _ in solutions]


def test_tight_tolerances_reach_the_certified_values_and_deviations(fits):
    found = []
    for graph, b, values, deviations in fits:
        solution = ft.solve(graph, tolerance=0, max_iterations=20_000)
        found.append(digits(solution[b], values))
        variance = 2 * solution.cost / (graph.factor_count - len(values))
        # Lanczos1's residuals are 1e-13, so doubles give its variance to only two digits.
        least = 2 if b.family.name == "Lanczos1" else 5
        assert digits(np.sqrt(variance * solution.covariance(b).diagonal()), deviations) >= least
    assert min(found) >= 4
    assert np.mean(found) >= 9
