"""The quick way to a constrained optimum, which may fail: Newton's method, from a warm start or
after an interior point method. Its system also shows whether an optimum is a saddle."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from factree.batch import setup_cache
from factree.batch.options import Options
from factree.core.problem import Problem
from factree.nonlinear.active_set_newton import solve_on_active_set
from factree.nonlinear.interior_point import InteriorPoint
from factree.nonlinear.minimizer import Descent
from factree.nonlinear.newton_system import NewtonSystem
from factree.nonlinear.sparse_solver import Analysis, analyze_problem
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats, Mask

_MOST_KEPT_NUMBERS = 5000  # in the values of a problem whose set-up is kept

_cache: setup_cache.SetupCache[NewtonSystem] = setup_cache.SetupCache(most_numbers=20_000)


class Attempt(NamedTuple):
    """The arrays have an entry for each row of each factor."""

    converged: bool
    is_convex: bool  # then what it converged to is no saddle
    cost: float
    analysis: Analysis
    multipliers: Floats
    is_active: Mask
    deviations: Floats


def _pattern_of(problem: Problem, options: Options) -> Hashable:
    if len(problem.values) > _MOST_KEPT_NUMBERS:
        return None
    bounds = [family.bounds for family in problem.families.values()]
    sides = tuple(own and (np.isfinite(own).tobytes(), np.equal(*own).tobytes()) for own in bounds)
    pattern = _cache.pattern_of(problem, options)
    return pattern and (pattern, sides)


def _set_up(
    problem: Problem, pattern: Hashable, options: Options, clock: Stopwatch
) -> NewtonSystem:
    if system := _cache.take(pattern):
        setup_cache.refill(system.state.problem, problem)
        system.state.read_bounds(problem)
        system.state.clock = clock
        return system
    if pattern:
        problem = setup_cache.detached_copy(problem)
    analysis = analyze_problem(problem, options.threads, options.earlier, options.ordering)
    clock.start("compile")
    return NewtonSystem(problem, analysis, problem.values, clock)


def _activate(system: NewtonSystem, multipliers: Floats) -> None:
    bounds = system.rows.residuals[system.of_bounds]
    is_active = np.concatenate([multipliers != 0, bounds == 0])
    system.activate(np.concatenate([multipliers, np.zeros(len(bounds))]), is_active)


def try_newton(
    problem: Problem,
    values: Floats,
    multipliers: Floats | None,
    descent: Descent,
    limit: int,
    options: Options,
    clock: Stopwatch,
) -> Attempt:
    """Moves `values`, unless it gives up. `multipliers` are a warm start."""
    clock.start("analyze")
    pattern = _pattern_of(problem, options)
    system = _set_up(problem, pattern, options, clock)
    clock.start("evaluate")
    converged = False
    is_kept = True
    try:
        if system.restart(values) and multipliers is not None:
            _activate(system, multipliers)
            converged = solve_on_active_set(system, descent, limit)
            if not converged and descent.may_go_on(limit):
                system.restart(values)
        if not converged and descent.may_go_on(limit) and np.isfinite(system.cost):
            converged = InteriorPoint(system, descent, limit).run()
            is_kept = converged or not descent.may_go_on(limit)
    finally:  # also after Ctrl-C
        if is_kept:
            values[:] = system.state.accepted
    rows = system.rows
    own = system.of_factors
    attempt = Attempt(
        converged,
        system.damping == 0,
        system.whole_cost(),
        system.analysis,
        rows.multipliers[own].copy(),
        rows.is_active[own].copy(),
        np.sqrt(rows.variances[own]),
    )
    if pattern:
        _cache.put(pattern, system)
    return attempt


class Perturbation(NamedTuple):
    values: Floats
    is_concave: Mask  # for a variable of each piece that may be at a saddle


def perturb(
    problem: Problem,
    values: Floats,
    multipliers: Floats,
    deviations: Floats,
    options: Options,
    clock: Stopwatch,
) -> Perturbation | None:
    """Move each variable at random, by so many standard deviations. None if the constraints are
    linear, since they then cause no saddle, and conflict everywhere if they do here."""
    clock.start("analyze")
    pattern = _pattern_of(problem, options)
    system = _set_up(problem, pattern, options, clock)
    found = None
    if system.is_curved and system.restart(values):
        state = system.state
        owners = state.owners()
        _activate(system, multipliers)
        is_concave = np.zeros(len(problem.flags), np.bool_)
        is_concave[owners[system.concave_unknowns()]] = True
        draws = np.random.default_rng(0).normal(size=state.unknown_count)
        state.retract(state.moves * draws * deviations[owners] / np.sqrt(system.scales))
        found = Perturbation(state.trial.copy(), is_concave)
    if pattern:
        _cache.put(pattern, system)
    return found
