"""Constrained least-squares problems with published optima, written from their formulas."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

INF = np.inf
ROOT2 = 2**0.5


class Published(NamedTuple):
    start: list
    least: float  # the sum of squares
    fit: Callable
    zero: Callable | None = None
    positive: Callable | None = None
    lower: object = -INF
    upper: object = INF
    local: float | None = None  # another local minimum, which IPOPT too reaches from the start
    precision: float = 1e-7


def rosenbrock(v):
    return [10 * (v[1] - v[0] ** 2), 1 - v[0]]


def wood(v):
    coupling = [10**0.5 * (v[1] + v[3] - 2), (v[1] - v[3]) / 10**0.5]
    return [*rosenbrock(v), 90**0.5 * (v[3] - v[2] ** 2), 1 - v[2], *coupling]


def gulf(v, count):
    fractions = np.arange(1, count + 1) / 100
    places = 25 + (-50 * np.log(fractions)) ** (2 / 3)
    return [
        np.exp(-((u - v[1]) ** v[2]) / v[0]) - t for u, t in zip(places, fractions, strict=True)
    ]


def chlorine(v):
    weeks = np.repeat(np.arange(8, 43, 2), [2, 4, 4, 3, 3, 2, 3, 3, 3, 3, 2, 3, 2, 1, 2, 2, 1, 1])
    percent = (
        "49 49 48 47 48 47 46 46 45 43 45 43 43 44 43 43 46 45 42 42 43 41 "
        "41 40 42 40 40 41 40 41 41 40 40 40 38 41 40 40 41 38 40 40 39 39"
    )
    return [
        int(seen) / 100 - v[0] - (0.49 - v[0]) * np.exp(-v[1] * float(week - 8))
        for week, seen in zip(weeks, percent.split(), strict=True)
    ]


def two_gamma_densities(v):
    seen = [0.00189, 0.1038, 0.268, 0.506, 0.577, 0.604, 0.725, 0.898, 0.947, 0.845]
    seen += [0.702, 0.528, 0.385, 0.257, 0.159, 0.0869, 0.0453, 0.01509, 0.00189]
    rate = v[2] + (1 - v[2]) * v[3]

    def density(time, shape, rate):
        exponent = shape * (np.log(rate * time) + 1 - rate * time)
        return np.sqrt(shape / 6.2832) * np.exp(exponent) / time / (1 + 1 / (12 * shape))

    return [
        v[2] * density(c / 7.658, v[1], rate)
        + (1 - v[2]) * density(c / 7.658, v[0], rate / v[3])
        - y
        for c, y in zip([0.1, *range(1, 19)], seen, strict=True)
    ]


def quartic_and_sextic(v):
    return [v[0] - v[1], v[2] - 1, (v[3] - 1) ** 2, (v[4] - 1) ** 3]


def five_variables(v, first=1):
    return [first * v[0] - v[1], v[1] + v[2] - 2, v[3] - 1, v[4] - 1]


def three_planes(v, first=0):
    return [v[0] + 3 * v[1] - first, v[2] + v[3] - 2 * v[4], v[1] - v[4]]


def sine_and_powers(v, first, second):
    return [v[0] ** 2 * v[3] + np.sin(v[3] - v[4]) - first, v[1] + v[2] ** 4 * v[3] ** 2 - second]


def distance_from_2_1(v):
    return [v[0] - 2, v[1] - 1]


# By number in Hock and Schittkowski (1981). Where the objective is a sum of squares less a
# constant, as in 21, 43 and 61, the constant is added to the optimum.
HOCK_SCHITTKOWSKI = {
    1: Published([-2, 1], 0, rosenbrock, lower=[-INF, -1.5]),
    2: Published([-2, 1], 0.0504261879, rosenbrock, lower=[-INF, 1.5], local=4.941229318),
    6: Published([-1.2, 1], 0, lambda v: [1 - v[0]], lambda v: [10 * (v[1] - v[0] ** 2)]),
    13: Published(
        [-2, -2],
        1,
        lambda v: [v[0] - 2, v[1]],
        positive=lambda v: [(1 - v[0]) ** 3 - v[1]],
        lower=0,
        precision=2e-3,  # at a cusp, where a violation of 1e-9 is worth its cube root
    ),
    14: Published(
        [2, 2],
        9 - 2.875 * 7**0.5,
        distance_from_2_1,
        lambda v: [v[0] - 2 * v[1] + 1],
        lambda v: [1 - v[0] ** 2 / 4 - v[1] ** 2],
    ),
    15: Published(
        [-2, 1],
        306.5,
        rosenbrock,
        positive=lambda v: [v[0] * v[1] - 1, v[0] + v[1] ** 2],
        upper=[0.5, INF],
    ),
    16: Published(
        [-2, 1],
        0.25,
        rosenbrock,
        positive=lambda v: [v[0] + v[1] ** 2, v[0] ** 2 + v[1]],
        lower=[-0.5, -INF],
        upper=[0.5, 1],
    ),
    17: Published(
        [-2, 1],
        1,
        rosenbrock,
        positive=lambda v: [v[1] ** 2 - v[0], v[0] ** 2 - v[1]],
        lower=[-0.5, -INF],
        upper=[0.5, 1],
    ),
    18: Published(
        [2, 2],
        5,
        lambda v: [v[0] / 10, v[1]],
        positive=lambda v: [v[0] * v[1] - 25, v[0] ** 2 + v[1] ** 2 - 25],
        lower=[2, 0],
        upper=50,
    ),
    20: Published(
        [-2, 1],
        81.5 - 25 * 3**0.5,
        rosenbrock,
        positive=lambda v: [v[0] + v[1] ** 2, v[0] ** 2 + v[1], v[0] ** 2 + v[1] ** 2 - 1],
        lower=[-0.5, -INF],
        upper=[0.5, INF],
        local=83.5 - 25 * 3**0.5,
    ),
    21: Published(
        [-1, -1],
        0.04,
        lambda v: [v[0] / 10, v[1]],
        positive=lambda v: [10 * v[0] - v[1] - 10],
        lower=[2, -50],
        upper=50,
    ),
    22: Published(
        [2, 2], 1, distance_from_2_1, None, lambda v: [2 - v[0] - v[1], v[1] - v[0] ** 2]
    ),
    23: Published(
        [3, 1],
        2,
        list,
        positive=lambda v: [
            *(v[0] + v[1] - 1, v[0] ** 2 + v[1] ** 2 - 1, 9 * v[0] ** 2 + v[1] ** 2 - 9),
            *(v[0] ** 2 - v[1], v[1] ** 2 - v[0]),
        ],
        lower=-50,
        upper=50,
    ),
    25: Published(
        [100, 12.5, 3], 0, lambda v: gulf(v, 99), lower=[0.1, 0, 0], upper=[100, 25.6, 5]
    ),
    26: Published(
        [-2.6, 2, 2],
        0,
        lambda v: [v[0] - v[1], (v[1] - v[2]) ** 2],
        lambda v: [(1 + v[1] ** 2) * v[0] + v[2] ** 4 - 3],
    ),
    27: Published(
        [2, 2, 2],
        0.04,
        lambda v: [(v[0] - 1) / 10, v[1] - v[0] ** 2],
        lambda v: [v[0] + v[2] ** 2 + 1],
    ),
    28: Published(
        [-4, 1, 1],
        0,
        lambda v: [v[0] + v[1], v[1] + v[2]],
        lambda v: [v[0] + 2 * v[1] + 3 * v[2] - 1],
    ),
    30: Published(
        [1, 1, 1], 1, list, None, lambda v: [v[0] ** 2 + v[1] ** 2 - 1], [1, -10, -10], upper=10
    ),
    31: Published(
        [1, 1, 1],
        6,
        lambda v: [3 * v[0], v[1], 3 * v[2]],
        positive=lambda v: [v[0] * v[1] - 1],
        lower=[-10, 1, -10],
        upper=[10, 10, 1],
    ),
    32: Published(
        [0.1, 0.7, 0.2],
        1,
        lambda v: [v[0] + 3 * v[1] + v[2], 2 * (v[0] - v[1])],
        lambda v: [1 - sum(v)],
        lambda v: [6 * v[1] + 4 * v[2] - v[0] ** 3 - 3],
        lower=0,
    ),
    38: Published([-3, -1, -3, -1], 0, wood, lower=-10, upper=10),
    42: Published(
        [1, 1, 1, 1],
        28 - 10 * ROOT2,
        lambda v: v - np.arange(1, 5),
        lambda v: [v[0] - 2, v[2] ** 2 + v[3] ** 2 - 2],
    ),
    43: Published(
        [0, 0, 0, 0],
        79.875 - 44,
        lambda v: [v[0] - 2.5, v[1] - 2.5, ROOT2 * (v[2] - 5.25), v[3] + 3.5],
        positive=lambda v: [
            8 - sum(v * v) - v[0] + v[1] - v[2] + v[3],
            10 - sum(v * v * [1, 2, 1, 2]) + v[0] + v[3],
            5 - sum(v * v * [2, 1, 1, 0]) - 2 * v[0] + v[1] + v[3],
        ],
    ),
    46: Published(
        [ROOT2 / 2, 1.75, 0.5, 2, 2], 0, quartic_and_sextic, lambda v: sine_and_powers(v, 1, 2)
    ),
    48: Published(
        [3, 5, -3, 2, -2],
        0,
        lambda v: [v[0] - 1, v[1] - v[2], v[3] - v[4]],
        lambda v: [sum(v) - 5, v[2] - 2 * (v[3] + v[4]) + 3],
    ),
    49: Published(
        [10, 7, 2, -3, 0.8],
        0,
        quartic_and_sextic,
        lambda v: [v[0] + v[1] + v[2] + 4 * v[3] - 7, v[2] + 5 * v[4] - 6],
    ),
    50: Published(
        [35, -31, 11, 5, -5],
        0,
        lambda v: [v[0] - v[1], v[1] - v[2], (v[2] - v[3]) ** 2, v[3] - v[4]],
        lambda v: v[:3] + 2 * v[1:4] + 3 * v[2:] - 6,
    ),
    51: Published([2.5, 0.5, 2, -1, 0.5], 0, five_variables, lambda v: three_planes(v, 4)),
    52: Published([2] * 5, 1859 / 349, lambda v: five_variables(v, 4), three_planes),
    53: Published([2] * 5, 176 / 43, five_variables, three_planes, lower=-10, upper=10),
    57: Published(
        [0.42, 5],
        0.02845966972,
        chlorine,
        positive=lambda v: [0.49 * v[1] - v[0] * v[1] - 0.09],
        lower=[0.4, -4],
    ),
    60: Published(
        [2, 2, 2],
        0.03256820025,
        lambda v: [v[0] - 1, v[0] - v[1], (v[1] - v[2]) ** 2],
        lambda v: [v[0] * (1 + v[1] ** 2) + v[2] ** 4 - 4 - 3 * ROOT2],
        lower=-10,
        upper=10,
    ),
    61: Published(
        [0, 0, 0],
        172.0625 - 143.6461422,
        lambda v: [2 * v[0] - 8.25, ROOT2 * (v[1] + 4), ROOT2 * (v[2] - 6)],
        lambda v: [3 * v[0] - 2 * v[1] ** 2 - 7, 4 * v[0] - v[2] ** 2 - 11],
    ),
    65: Published(
        [-5, 5, 0],
        0.9535288567,
        lambda v: [v[0] - v[1], (v[0] + v[1] - 10) / 3, v[2] - 5],
        positive=lambda v: [48 - sum(v * v)],
        lower=[-4.5, -4.5, -5],
        upper=[4.5, 4.5, 5],
    ),
    70: Published(
        [2, 4, 0.04, 2],
        0.007498464,
        two_gamma_densities,
        positive=lambda v: [v[2] + (1 - v[2]) * v[3]],
        lower=1e-5,
        upper=[100, 100, 1, 100],
    ),
    77: Published(
        [2] * 5,
        0.24150513,
        lambda v: [v[0] - 1, *quartic_and_sextic(v)],
        lambda v: sine_and_powers(v, 2 * ROOT2, 8 + ROOT2),
    ),
    79: Published(
        [2] * 5,
        0.0787768209,
        lambda v: [v[0] - 1, v[0] - v[1], v[1] - v[2], (v[2] - v[3]) ** 2, (v[3] - v[4]) ** 2],
        lambda v: [
            v[0] + v[1] ** 2 + v[2] ** 3 - 2 - 3 * ROOT2,
            v[1] - v[2] ** 2 + v[3] + 2 - 2 * ROOT2,
            v[0] * v[4] - 2,
        ],
    ),
}


def helical_valley(v):
    turns = np.arctan(v[1] / v[0]) / (2 * np.pi) + (1 - np.sign(v[0])) / 4
    return [10 * (v[2] - 10 * turns), 10 * (np.sqrt(v[0] ** 2 + v[1] ** 2) - 1), v[2]]


def gaussian(v):
    rising = [0.0009, 0.0044, 0.0175, 0.054, 0.1295, 0.242, 0.3521]
    seen = enumerate([*rising, 0.3989, *reversed(rising)])
    return [v[0] * np.exp(-v[1] * ((7 - k) / 2 - v[2]) ** 2 / 2) - y for k, y in seen]


def box(v):
    return [
        np.exp(-t * v[0]) - np.exp(-t * v[1]) - v[2] * (np.exp(-t) - np.exp(-10 * t))
        for t in (0.1, 0.2, 0.3)
    ]


def brown_and_dennis(v):
    return [
        (v[0] + v[1] * t - np.exp(t)) ** 2 + (v[2] + v[3] * np.sin(t) - np.cos(t)) ** 2
        for t in np.arange(1, 21) / 5
    ]


def biggs(v):
    def model(p, t):
        return p[2] * np.exp(-p[0] * t) - p[3] * np.exp(-p[1] * t) + p[5] * np.exp(-p[4] * t)

    return [model(v, t) - model([1, 10, 1, 5, 4, 3], t) for t in np.arange(1, 14) / 10]


# From Moré, Garbow and Hillstrom (1981), with the bounds that Ceres's example lists. Its
# optimum of the Gulf problem is that of 3 residuals and not of its 100, so this one is IPOPT's.
BOUNDED = {
    "powell": Published(
        [0, 1],
        1.5125937e-10,
        lambda v: [1e4 * v[0] * v[1] - 1, np.exp(-v[0]) + np.exp(-v[1]) - 1.0001],
        lower=[0, 1],
        upper=[1, 9],
    ),
    "brown": Published(
        [1, 1],
        784,
        lambda v: [v[0] - 1e6, v[1] - 2e-6, v[0] * v[1] - 2],
        lower=[0, 3e-5],
        upper=[1e6, 100],
    ),
    "beale": Published(
        [1, 1],
        0,
        lambda v: [y - v[0] * (1 - v[1] ** k) for k, y in enumerate([1.5, 2.25, 2.625], 1)],
        lower=[0.6, 0.5],
        upper=[10, 100],
    ),
    "helix": Published(
        [-1, 0, 0], 0.99042212, helical_valley, lower=[-100, -1, -1], upper=[0.8, 1, 1]
    ),
    "gaussian": Published(
        [0.4, 1, 0], 1.12793277e-8, gaussian, lower=[0.398, 1, -0.5], upper=[4.2, 2, 0.1]
    ),
    "gulf": Published(
        [5, 2.5, 0.15], 5.29086243, lambda v: gulf(v, 100), lower=[1e-16, 0, 0], upper=10
    ),
    "box": Published([0, 10, 20], 3.0998153e-6, box, lower=[0, 5, 0], upper=[2, 9.5, 20]),
    "wood": Published([-3, -1, -3, -1], 1.5567008, wood, lower=-100, upper=[0, 10, 100, 100]),
    "brown and dennis": Published(
        [25, 5, -5, -1],
        88860.479,
        brown_and_dennis,
        lower=[-10, 0, -100, -20],
        upper=[100, 15, 0, 0.2],
    ),
    "biggs": Published(
        [1, 2, 1, 1, 1, 1], 5.3209865e-4, biggs, lower=[0, 0, 0, 1, 0, 0], upper=[2, 8, 1, 7, 5, 5]
    ),
}
PUBLISHED = HOCK_SCHITTKOWSKI | BOUNDED


def least_by_ipopt(problem):
    import casadi

    start = problem.start
    symbols = casadi.SX.sym("v", len(start))
    v = np.empty(len(start), object)
    for k in range(len(start)):
        v[k] = symbols[k]
    zero = list(problem.zero(v)) if problem.zero else []
    positive = list(problem.positive(v)) if problem.positive else []
    program = {
        "x": symbols,
        "f": casadi.sumsqr(casadi.vertcat(*problem.fit(v))),
        "g": casadi.vertcat(*zero, *positive),
    }
    exact = {"tol": 1e-13, "bound_relax_factor": 0, "print_level": 0, "sb": "yes"}
    solver = casadi.nlpsol("solver", "ipopt", program, {"ipopt": exact, "print_time": False})
    most = np.repeat([0, INF], [len(zero), len(positive)])
    return float(solver(x0=start, lbx=problem.lower, ubx=problem.upper, lbg=0, ubg=most)["f"])
