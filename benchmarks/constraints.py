"""Trajectory optimisation beside IPOPT, which gets expanded expressions through CasADi."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import factree as ft
from benchmarks.common import THREADS, print_table


def car(state, control, seconds, maths):
    _, _, heading, speed = (state[k] for k in range(4))
    velocity = [speed * maths.cos(heading), speed * maths.sin(heading)]
    rates = [*velocity, speed * maths.tan(control[1]), control[0]]
    return [state[k] + seconds * rate for k, rate in enumerate(rates)]


def semi_implicit(state, accelerations, seconds):
    count = len(accelerations)
    speeds = [state[count + k] + seconds * own for k, own in enumerate(accelerations)]
    return [state[k] + seconds * speed for k, speed in enumerate(speeds)] + speeds


def cart_pole(state, control, seconds, maths):
    """A cart of 1 kg, with 0.3 kg at the end of a pole of 0.5 m."""
    sine = maths.sin(state[1])
    cosine = maths.cos(state[1])
    cart = (control[0] + 0.3 * sine * (0.5 * state[3] ** 2 + 9.81 * cosine)) / (1 + 0.3 * sine**2)
    return semi_implicit(state, [cart, -(cart * cosine + 9.81 * sine) / 0.5], seconds)


def arm(state, control, seconds, _):
    return semi_implicit(state, [control[k] for k in range(7)], seconds)


def position(state, _):
    return state[0], state[1]


def hand(state, maths):
    """Of a planar arm with seven links of 0.3 m."""
    headings = list(itertools.accumulate(state[k] for k in range(7)))
    return 0.3 * sum(map(maths.cos, headings)), 0.3 * sum(map(maths.sin, headings))


class Task(NamedTuple):
    dynamics: Callable
    seconds: float
    first: list
    last: list
    limits: list
    point: Callable = position
    obstacles: tuple = ()  # the centre and radius of each

    def clearances(self, state, maths):
        x, y = self.point(state, maths)
        return [(x - a) ** 2 + (y - b) ** 2 - radius**2 for a, b, radius in self.obstacles]


TASKS = {
    "car": Task(
        car, 10, [0, 0, 0, 1], [10, 0, 0, 1], [1, 0.4], position, ((3, 0.3, 1), (7, -0.4, 1))
    ),
    "cart-pole": Task(cart_pole, 2, [0, 0, 0, 0], [1, np.pi, 0, 0], [12]),
    "arm": Task(
        arm, 3, [0.1] * 7 + [0] * 7, [1.6] + [0.2] * 6 + [0] * 7, [1] * 7, hand, ((0.6, 2.1, 0.4),)
    ),
}


def graph_of(task, count):
    seconds = task.seconds / count
    state_type = ft.Vec(len(task.first))
    control_type = ft.Vec(len(task.limits))

    @ft.factor
    def step(before: state_type, control: control_type, after: state_type):
        return after - np.array(task.dynamics(before, control, seconds, np))

    @ft.factor
    def clearance(state: state_type):
        return task.clearances(state, np)

    s = ft.Variables("s", state_type)
    u = ft.Variables("u", control_type)
    k = np.arange(count)
    graph = ft.Graph()
    graph.set(s[0 : count + 1], np.linspace(task.first, task.last, count + 1))
    graph.fix(s[[0, count]])
    graph.bound(u[k], np.negative(task.limits), task.limits)
    graph.add(ft.prior(u[k], np.zeros(len(task.limits)), noise=ft.Noise.sigma(seconds**-0.5)))
    graph.add(step(s[k], u[k], s[k + 1], constraint="=="))
    if task.obstacles:
        graph.add(clearance(s[1:count], constraint=">="))
    return graph


def ipopt_for(task, count):
    """A function that solves the task, and returns its cost."""
    import casadi

    seconds = task.seconds / count
    inner = casadi.SX.sym("s", len(task.first), count - 1)
    u = casadi.SX.sym("u", len(task.limits), count)
    s = casadi.horzcat(casadi.DM(task.first), inner, casadi.DM(task.last))
    steps = [
        s[:, k + 1] - casadi.vertcat(*task.dynamics(s[:, k], u[:, k], seconds, casadi))
        for k in range(count)
    ]
    clearances = [gap for k in range(1, count) for gap in task.clearances(s[:, k], casadi)]
    program = {
        "x": casadi.veccat(inner, u),
        "f": casadi.sumsqr(u) * seconds / 2,
        "g": casadi.vertcat(*steps, *clearances),
    }
    quiet = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": False}
    solver = casadi.nlpsol("solver", "ipopt", program, quiet)
    guess = np.linspace(task.first, task.last, count + 1)[1:-1]
    start = np.append(guess, np.zeros(u.numel()))
    upper = np.append(np.full(guess.size, np.inf), np.tile(task.limits, count))
    most = np.repeat([0, np.inf], [count * len(task.first), len(clearances)])
    return lambda: float(solver(x0=start, lbx=-upper, ubx=upper, lbg=0, ubg=most)["f"])


def timed(call, repeats):
    result = call()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return result, f"{1e3 * statistics.median(times):,.1f}"


def row(name, count, repeats):
    graph = graph_of(TASKS[name], count)
    solution, ours = timed(lambda: ft.solve(graph, threads=THREADS), repeats)
    cost, theirs = timed(ipopt_for(TASKS[name], count), repeats)
    violation = f"{solution.violation:.0e}" if solution.converged else "not converged"
    return name, count, ours, theirs, f"{solution.cost:.7g}", f"{cost:.7g}", violation


def run(repeats):
    header = ["task", "steps", "ms", "IPOPT's ms", "cost", "IPOPT's cost", "violation"]
    rows = (row(name, count, repeats) for name in TASKS for count in (50, 200, 2000))
    print_table("Constrained trajectories", header, rows)
