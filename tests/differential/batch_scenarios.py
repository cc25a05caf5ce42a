"""Seeded batch problems, each solved by factree in awkward units and by an oracle in plain ones.

The tests run a few seeds, and `python -m benchmarks verdicts` runs many.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

import factree as ft
from tests.differential import batch_oracle as oracle
from tests.differential.batch_oracle import Term, logarithm, relative, stepped, turns

LINEAR_SOLVERS = [
    "auto",
    "cholesky",
    "qr",
    "dense-schur",
    "sparse-schur",
    "iterative-schur",
    "conjugate-gradients",
]
FOCAL = 800.0
CAMERA = ft.PinholeCamera([FOCAL, FOCAL, 0, 0])
BYSTANDER = ft.Variables("bystander", ft.Scalar)


@ft.factor
def decay(model: ft.Vec2, time: ft.Scalar, reading: ft.Scalar):
    return model[0] * np.exp(-model[1] * time) - reading


class Verdict(NamedTuple):
    grade: Literal["right", "gave up", "false"]
    excess: float  # over the oracle's cost
    iterations: int
    reason: str


@dataclass
class Scenario:
    """Lengths in the graph are `unit` times the oracle's, and positions start from `origin`."""

    rng: np.random.Generator
    traits: dict = field(default_factory=dict)
    graph: ft.Graph = field(default_factory=ft.Graph)
    terms: list = field(default_factory=list)
    truth: dict = field(default_factory=dict)
    is_unique: bool = True

    def choose(self, trait, *choices):
        self.traits[trait] = choices[self.rng.integers(len(choices))]
        return self.traits[trait]

    def choose_frame(self, dimensions):
        self.dimensions = dimensions
        self.unit = self.choose("unit", 1.0, 1.0, 1e-3, 1e3)
        self.origin = self.choose("origin", 0.0, 5e6) * np.array([0.1, 1, 1e-4][:dimensions])
        self.loss = self.choose("loss", None, None, "Huber", "Cauchy")
        # A loss is in standard deviations, so with one the noise must be stated rightly.
        self.stated = 1.0 if self.loss else self.choose("stated noise", 1.0, 1.0, 1e-4, 1e4)

    def in_graph(self, rows, is_offset=False):
        rows = rows.copy()
        rows[:, : self.dimensions] += 0 if is_offset else self.origin
        rows[:, : self.dimensions] *= self.unit
        return rows

    def typed(self, rows, kind, is_offset=False):
        rows = self.in_graph(rows, is_offset)
        return {ft.SE2: ft.SE2.from_xytheta, ft.SE3: ft.SE3.from_xyz_xyzw}.get(kind, np.array)(rows)

    def family(self, name, kind, truth):
        self.truth[name] = truth
        return ft.Variables(name, kind)

    def add(self, kind, arguments, function, sigmas, lengths=0, loss=None):
        """`lengths` is how many of the residual's first entries are lengths."""
        keys = [a for a in arguments if isinstance(a, ft.Keys)]
        sigmas = self.stated * np.array(sigmas, float, ndmin=2)
        places = [(own.family.name, own.ids.astype(int)) for own in keys]
        self.terms.append(Term(function, places, sigmas, loss))
        noise = ft.Noise.sigma(
            sigmas * np.where(np.arange(sigmas.shape[1]) < lengths, self.unit, 1)
        )
        loss = loss and getattr(ft, loss)(oracle.LOSS_SCALE)
        self.graph.add(kind(*arguments, noise=noise, loss=loss))

    def add_fixes(self, keys, sigma):
        """Under a loss, some are the graph's zero, as from a receiver without a fix."""
        size = self.dimensions
        true = self.truth[keys.family.name][keys.ids.astype(int), :size]
        fixes = true + self.rng.normal(0, sigma, true.shape)
        if self.loss:
            false_count = int(self.choose("false fixes", 0.1, 0.25) * len(fixes))
            fixes[self.rng.choice(len(fixes), false_count, False)] = -self.origin - 500
        arguments = keys, self.in_graph(fixes)
        miss = lambda pose: pose[:, :size] - fixes  # noqa: E731
        self.add(ft.position, arguments, miss, [sigma] * size, size, self.loss)

    def choose_displacement(self, scales):
        """A function that moves the whole guess away from where it belongs."""
        size = self.dimensions
        shift = self.choose("shift", 0.0, 30.0, 1e3, "to the origin")
        shift = -self.origin if isinstance(shift, str) else shift * self.rng.normal(size=size)
        angle = self.choose("turn", 0.0, 0.3, 2.0, np.pi)
        scale = self.choose("scale", *scales)
        axis = self.rng.normal(size=3) if size == 3 else np.array([0, 0, 1.0])
        turn = Rotation.from_rotvec(angle * axis / np.linalg.norm(axis))

        def displaced(rows):
            rows = rows.copy()
            rows[:, :size] = scale * rows[:, :size] @ turn.as_matrix()[:size, :size].T + shift
            if rows.shape[1] == 7:
                rows[:, 3:] = (turn * turns(rows)).as_quat()
            elif rows.shape[1] > size:
                rows[:, 2] += angle
            return rows

        return displaced

    def add_bystanders(self):
        """Variables that share no factor with the rest, and cost far more."""
        count = self.choose("bystanders", 0, 0, 4000)
        if count:
            ids = np.arange(count)
            self.graph.set(BYSTANDER[ids], 0.0)
            noise = ft.Noise.sigma(1e-4)
            self.graph.add(ft.between(BYSTANDER[ids[:-1]], BYSTANDER[ids[1:]], 1.0, noise=noise))
            self.graph.add(ft.prior(BYSTANDER[ids], self.rng.normal(size=count), noise=noise))

    @cached_property
    def least_costs(self):
        return oracle.costs(self.terms, oracle.minimize(self.terms, self.truth))

    def values_of(self, solution):
        values = {}
        for name in self.truth:
            found = solution[self.graph.keys(name)]
            values[name] = rows = np.array(getattr(found, "params", found))
            rows[:, : self.dimensions] = rows[:, : self.dimensions] / self.unit - self.origin
        return values

    def judge(self, linear_solver, **options):
        solution = ft.solve(self.graph, linear_solver=linear_solver, **options)
        # In units of the true noise, where 0.05 is a third of a standard deviation in all.
        values = self.values_of(solution)
        costs = oracle.costs(self.terms, values)
        least = self.least_costs
        if (least - costs).sum() * self.stated**2 > 1e-3:  # the oracle stalled, so it goes on here
            least = oracle.costs(self.terms, oracle.minimize(self.terms, values))
        excess = float((costs - least).sum() * self.stated**2)
        is_true = excess < 0.05 and ("not unique" in solution.reason) != self.is_unique
        grade = "gave up" if not solution.converged else "right" if is_true else "false"
        return Verdict(grade, excess, solution.iterations, solution.reason)


def _pixels(poses, points):
    seen = turns(poses).inv().apply(points - poses[:, :3])
    return FOCAL * seen[:, :2] / seen[:, 2:]


def survey(scenario, size):
    """Aerial photographs, in a frame that fixes, a held gauge or nothing decides."""
    rng = scenario.rng
    cameras = 8 * size
    count = 60 * size
    scenario.choose_frame(3)
    angles = np.c_[np.pi + rng.normal(0, 0.05, cameras), rng.normal(0, 0.05, cameras)]
    attitudes = Rotation.from_euler("xyz", np.c_[angles, rng.uniform(-3, 3, cameras)])
    poses = np.c_[rng.uniform([-30, -30, 75], [30, 30, 85], (cameras, 3)), attitudes.as_quat()]
    points = rng.uniform([-40, -40, -8], [40, 40, 8], (count, 3))
    x, p = scenario.family("pose", ft.SE3, poses), scenario.family("point", ft.Vec3, points)
    images = rng.random((count, cameras)).argsort(axis=1)[:, :4].ravel()
    seen = np.arange(count).repeat(4)
    if scenario.choose("point seen once", False, False, False, True):
        images = images[3:]
        seen = seen[3:]
        scenario.is_unique = False
    pixels = _pixels(poses[images], points[seen]) + rng.normal(0, 1, (len(seen), 2))
    arguments = x[images], CAMERA, p[seen], pixels
    scenario.add(ft.projection, arguments, lambda *rows: _pixels(*rows) - pixels, [1.0, 1.0])

    frame = scenario.choose("frame", "fixes", "fixes", "fixes", "two fixes", "held", "free")
    displaced = scenario.choose_displacement([1.0, 1.0, 0.02, 50.0])
    guess = stepped(poses, rng.normal(0, [0.3] * 3 + [0.005] * 3, (cameras, 6)))
    scenario.graph.set(x[0:cameras], scenario.typed(displaced(guess), ft.SE3))
    guess = points + rng.normal(0, 0.3, points.shape)
    scenario.graph.set(p[0:count], scenario.typed(displaced(guess), ft.Vec3))
    scenario.is_unique &= frame in ("fixes", "held")
    if frame == "held":
        ft.fix_gauge(scenario.graph)
    elif frame != "free":
        sigma = scenario.choose("fix sigma", 0.01, 0.3, 3.0)
        scenario.add_fixes(x[0 : cameras if frame == "fixes" else 2], sigma)


def drive(scenario, size):
    """Odometry and fixes, in the plane or in space, from a displaced guess or from none."""
    rng = scenario.rng
    count = 60 * size
    kind = scenario.choose("group", ft.SE2, ft.SE3)
    scenario.choose_frame(dimensions := 2 if kind is ft.SE2 else 3)
    headings = rng.normal(0, 0.25, count).cumsum()
    places = np.c_[np.cos(headings), np.sin(headings), rng.normal(0, 0.1, count)].cumsum(axis=0)
    poses = np.c_[2 * places[:, :2], headings]
    if kind is ft.SE3:
        poses = np.c_[2 * places, Rotation.from_euler("z", headings[:, None]).as_quat()]
    x = scenario.family("pose", kind, poses)
    spread = scenario.choose("spread of sigma", 0, 0, 2, 5)  # in orders of magnitude
    sigmas = np.array([0.05] * dimensions + [0.005] * (kind.dim - dimensions))
    sigmas = sigmas * 10.0 ** rng.uniform(-spread, 0, (count - 1, 1))
    measured = stepped(relative(poses[:-1], poses[1:]), rng.normal(0, sigmas))
    scenario.add(
        ft.between,
        (x[0 : count - 1], x[1:count], scenario.typed(measured, kind, is_offset=True)),
        lambda a, b: logarithm(relative(measured, relative(a, b))),
        sigmas,
        dimensions,
    )
    scenario.add_fixes(x[0:count:3], scenario.choose("fix sigma", 0.05, 1.0))
    if scenario.choose("has a guess", False, True):
        guess = stepped(poses, rng.normal(0, 0.02, (count, kind.dim)))
        scenario.graph.set(
            x[0:count], scenario.typed(scenario.choose_displacement([1.0])(guess), kind)
        )


def curve_fits(scenario, size):
    """Several, whose readings differ in size by orders of magnitude, with the same stated noise."""
    rng = scenario.rng
    count = scenario.choose("fits", 1, 5 * size)
    scenario.choose_frame(1)
    scenario.origin = scenario.origin * 0
    models = rng.uniform([1, 0.3], [4, 1.5], (count, 2))
    model = scenario.family("model", ft.Vec2, models)
    own = np.arange(count).repeat(40)
    times = np.tile(np.linspace(0, 4, 40), count)
    sigma = scenario.choose("sigma", 0.05, 1e-6)
    readings = decay.function(models[own].T, times, 0) + rng.normal(0, sigma, len(own))
    if scenario.loss:
        readings[::9] += scenario.choose("outliers", 1.0, 1e6)
    scenario.graph.set(
        model[0:count], scenario.in_graph(models * rng.uniform(0.7, 1.4, (count, 2)))
    )
    miss = lambda rows: decay.function(rows.T, times, readings)[:, None]  # noqa: E731
    scenario.add(
        decay, (model[own], times, scenario.unit * readings), miss, sigma, 1, scenario.loss
    )


KINDS = {"survey": survey, "drive": drive, "curve fits": curve_fits}


def scenario_of(kind, seed, size=1):
    scenario = Scenario(np.random.default_rng([seed, size]))
    KINDS[kind](scenario, size)
    scenario.add_bystanders()
    return scenario
