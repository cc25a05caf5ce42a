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


def graphs_of(task, count):
    """A function that builds the task's graph, with ids from a given one."""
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

    def build(first=0, unchecked=1):
        k = first + np.arange(count)
        graph = ft.Graph()
        graph.set(s[first : first + count + 1], np.linspace(task.first, task.last, count + 1))
        graph.fix(s[[first, first + count]])
        graph.bound(u[k], np.negative(task.limits), task.limits)
        graph.add(ft.prior(u[k], np.zeros(len(task.limits)), noise=ft.Noise.sigma(seconds**-0.5)))
        graph.add(step(s[k], u[k], s[k + 1], constraint="=="))
        if task.obstacles:
            graph.add(clearance(s[k[unchecked:]], constraint=">="))
        return graph

    return build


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
    """The result, and the median of the milliseconds after a first call."""
    result = call()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return result, 1e3 * statistics.median(times)


def compare(name, count, repeats):
    """Every solve is of a new graph, whose ids no earlier set-up has."""
    graphs = iter(list(map(graphs_of(TASKS[name], count), range(repeats + 1))))
    solution, ours = timed(lambda: ft.solve(next(graphs), threads=THREADS), repeats)
    ipopt = ipopt_for(TASKS[name], count)
    began = time.perf_counter()
    cost = ipopt()
    theirs = 1e3 * (time.perf_counter() - began)
    if theirs < 5000:  # the arm at 2,000 steps takes half a minute
        theirs = timed(ipopt, repeats)[1]
    violation = f"{solution.violation:.0e}" if solution.converged else "not converged"
    times = f"{ours:,.1f}", f"{theirs:,.1f}", f"{theirs / ours:.1f}x"
    return theirs / ours, (name, count, *times, f"{solution.cost:.7g}", f"{cost:.7g}", violation)


def control(name, periods=40):
    """Receding-horizon control with disturbances. A period sets the state, solves, and reads the
    first control. The car's goal moves on at its speed, and the others must stay at theirs."""
    task = TASKS[name]
    seconds = task.seconds / 50
    graph = graphs_of(task, 50)(unchecked=3)  # no control can move the next states off an obstacle
    s = graph.variables["s"]
    u = graph.variables["u"]
    rng = np.random.default_rng(0)
    state = np.array(task.first, float)
    goal = np.array(task.last, float)
    solution = ft.solve(graph, threads=THREADS)
    action = np.atleast_1d(solution[u[0]])
    times = []
    iterations = []
    for _ in range(periods):
        state = task.dynamics(state, action, seconds, np) + rng.normal(0, 1e-3, len(state))
        goal[0] += seconds * (name == "car")
        began = time.perf_counter()
        graph.set(s[[0, 50]], [state, goal])
        solution = ft.solve(graph, start=solution, threads=THREADS)
        action = np.atleast_1d(solution[u[0]])
        times.append(1e3 * (time.perf_counter() - began))
        iterations.append(solution.iterations if solution.converged else np.inf)
    summary = (f"{statistic(times):.2f}" for statistic in (statistics.median, max))
    return name, *summary, f"{statistics.median(iterations):g}", max(iterations)


def run(repeats):
    cases = itertools.product(TASKS, (50, 200, 2000))
    gains, rows = zip(*(compare(*case, repeats) for case in cases), strict=True)
    header = ["task", "steps", "ms", "IPOPT's ms", "gain", "cost", "IPOPT's cost", "violation"]
    print_table("Constrained trajectories", header, rows)
    print(f"Geometric mean: {statistics.geometric_mean(gains):.1f}x")
    header = ["task", "median ms", "longest ms", "median iterations", "most iterations"]
    print_table("Warm steps of predictive control", header, map(control, TASKS))
