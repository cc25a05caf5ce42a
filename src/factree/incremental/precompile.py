"""Compiles and loads, before a live program's loop, all the code that its updates could reach."""

import contextlib
import importlib
import itertools
import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from factree.autodiff.bulk import LEAST_BULK_COUNT
from factree.batch.options import Options
from factree.batch.solver import solve_batch
from factree.core import dense_factor
from factree.core.between_factors import between_factors_of
from factree.core.graph import Graph, require_graph
from factree.core.loss import Cauchy
from factree.core.noise import Noise
from factree.core.problem import Batch, Problem
from factree.core.rebuild import add_variables, factors_from
from factree.core.residual import Output
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Variables
from factree.errors import MissingValueError, NumericalError, UnderconstrainedError
from factree.factors.motion import between
from factree.geometry.manifold import LieGroup, Manifold
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Space, Vec
from factree.incremental import world_motion
from factree.incremental.smoother import Smoother
from factree.initialize import chordal
from factree.initialize.guesses import completed
from factree.initialize.tree_integration import integration_kernel
from factree.marginals.diagnosis import diagnose
from factree.nonlinear.evaluator import step_kernel
from factree.nonlinear.point_detection import LARGEST_POINT
from factree.nonlinear.schur.accumulation import observation_kernel
from factree.robust.candidates import Candidates
from factree.robust.clusters import rigid_motion_kernel
from factree.runtime import ahead

# The longest first. An update that cannot settle asks the batch solver, hence all the others.
_KERNELS = [
    "incremental.transaction.*",
    *(f"{folder}.*" for folder in ("incremental", "symbolic", "core", "runtime", "initialize")),
    *(f"linear.{name}.*" for name in ("cholesky", "qr", "plan", "schedule", "records", "merging")),
    *(f"linear.{name}.*" for name in ("inverse", "paths", "columns", "reflections")),
    "nonlinear.components.*",
    "nonlinear.state.*",
    "robust.*",
    "imu.*",
]


def _whatever_the_outcome() -> contextlib.suppress:
    """The example need not be solvable: code is loaded before it finds that out."""
    return contextlib.suppress(MissingValueError, NumericalError, UnderconstrainedError)


def _without_one_value(problem: Problem) -> Iterator[Problem]:
    """For each variable of the first factor of each kind."""
    for batch in problem.batches:
        for family, rows in batch.variables:
            flags = problem.flags.copy()
            flags[family.variables.start + rows[0]] &= ~np.uint8(HAS_VALUE)
            yield replace(problem, flags=flags)


def _load_outputs(batch: Batch) -> None:
    for output in get_args(Output):
        if output != "hessian" or not batch.form.is_wide:
            batch.kernel(output)


def _load_factors(problem: Problem) -> None:
    for batch in problem.batches:
        _load_outputs(batch)
        in_world_axes = tuple(family.in_world_axes for family, _ in batch.variables)
        batch.form._replace(loss=None).kernel("jacobian", in_world_axes)  # for gating
    for incomplete in _without_one_value(problem):
        with _whatever_the_outcome():
            completed(incomplete)
    for linear_solver in ("cholesky", "qr"):
        with _whatever_the_outcome():
            solve_batch(
                problem, Options(linear_solver=linear_solver, initialize=False, max_iterations=2)
            )
    with _whatever_the_outcome():
        diagnose(problem, problem.values, 1)


def _can_be_seen_from(space: Space, frame: Space) -> bool:
    group = frame.manifold
    if group is None or not issubclass(group, LieGroup):
        return False
    return space in (frame, Vec(group.point_size))


def _load_marginal_priors(axes: list[tuple[Space, bool]]) -> None:
    """Those on variables of these spaces, each with whether it steps along the world's axes."""
    world_motion.gauge_kernel()
    for space, shift in axes:
        step_kernel(space, shift)
        if space.manifold and space.manifold.local is Manifold.local:
            continue
        for role in world_motion.roles_of(space):
            if space.manifold or role != world_motion.STAYS:
                world_motion.chart_kernel(space, role, shift)
        frames = [frame for frame in axes if _can_be_seen_from(space, frame[0])]
        for frame in [None, *frames] if space.manifold else frames:
            dense_factor.coordinates_kernel(space, shift, frame)
    for output in ("cost", "weight", "residual", "jacobian"):
        dense_factor.dense_residual((), 0, False).compile(True, None, output, ())


def _load_operations(group: Any) -> None:
    """Single values and long arrays of them have their own code."""
    for shape in ((), (LEAST_BULK_COUNT,)):
        value = group.exp(np.zeros((*shape, group.dim)))
        (value @ value.inverse()).log()
        value @ np.zeros(group.point_size)
        value.adjoint()
        group.from_matrix(value.to_matrix())
    if hasattr(value, "rotation"):
        _load_operations(type(value.rotation))


def _point_sizes(problem: Problem) -> set[int]:
    """Of the families that could be points: small ones, of which no factor joins two."""
    families = set(problem.families.values())
    for batch in problem.batches:
        own = [family for family, _ in batch.variables]
        families -= {family for family in own if own.count(family) > 1}
    return {family.space.dim for family in families if family.space.dim <= LARGEST_POINT}


def _eliminate_points(size: int) -> None:
    """The kernels are compiled for one size of point. The example might not reach them all."""
    v = Variables("v", Vec(size))
    star = Graph()
    star.set(v[0:4], np.zeros(size))
    star.fix(v[1])
    star.add(between(v[0], v[1:4], np.ones(size), noise=Noise.sigma(1.0)))
    for linear_solver in ("dense-schur", "sparse-schur", "iterative-schur"):
        solve_batch(Problem.of(star), Options(linear_solver=linear_solver, initialize=False))


def _load_schur_solvers(problem: Problem) -> None:
    """Their code leaves out a variable that is fixed in all factors of a kind."""
    if len(problem.families) == 1 or not (sizes := _point_sizes(problem)):
        return
    for size in sizes:
        _eliminate_points(size)
    for batch in problem.batches:
        is_fixed = [(problem.flags[members] & FIXED).all() for members in batch.members()]
        dims = batch.form.residual.dims
        for slot, size in enumerate(dims):
            if size in sizes and not batch.form.is_wide:
                others = tuple(other for other in range(len(dims)) if other != slot)
                moving = tuple(other for other in others if not is_fixed[other])
                for kept in (others, moving, ()):  # at first, the only pose may be a fixed one
                    observation_kernel(batch, slot, kept)


def _load_reviews(problem: Problem) -> None:
    """A robust smoother reviews its verdicts by the batch method.

    That judges factors without their losses, aligns maps under a Cauchy loss or starts them anew,
    and eliminates points first where they are many.
    """
    plain = Candidates(problem, None).problem
    for batch in plain.batches:
        _load_outputs(batch)
        replace(batch, form=batch.form._replace(loss=Cauchy)).kernel("cost")
    _load_schur_solvers(plain)
    for link in between_factors_of(problem):
        chordal.load_kernels(link)
        rigid_motion_kernel(link.space)
        if link.space.manifold:
            integration_kernel(link.space)


def _with_measurements_alone(example: Graph) -> Graph:
    """The smoother runs a constraint by the code of an ordinary factor."""
    problem = Problem.of(require_graph(example), takes_constraints=True)
    graph = Graph()
    add_variables(graph, problem, np.ones(len(problem.flags), np.bool_))
    for factors in map(factors_from, problem.batches):
        graph.add(replace(factors, form=factors.form._replace(constraint=None)))
    return graph


def precompile(example: Graph) -> None:
    """Compile and load all the code that a `Smoother` could need, so that no update waits for any.

    `example` is a small graph with a factor of each kind that the program will add, with the same
    types of variable, form of noise and loss. If the program fixes single components of a family,
    the example should too. It is left as it is, and need not be solvable.
    """
    problem = completed(Problem.of(_with_measurements_alone(example)))
    ahead.load_all(_KERNELS)
    for folder in ("incremental", "batch", "initialize", "marginals", "robust"):
        package = importlib.import_module(f"factree.{folder}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    for name in ("factree.nonlinear.null_space", "scipy.special"):
        importlib.import_module(name)

    families = problem.families.values()
    _load_marginal_priors([(family.space, family.in_world_axes) for family in families])
    _load_factors(problem)
    _load_reviews(problem)
    spaces = itertools.chain(*(batch.form.residual.spaces for batch in problem.batches))
    # A map that jumps is turned by an SO3, even if it is planar.
    for manifold in {SO3, *(space.manifold for space in spaces)}:
        if manifold and issubclass(manifold, LieGroup):
            _load_operations(manifold)

    smoother = Smoother()
    smoother.add(example)
    with _whatever_the_outcome():
        smoother.update()
        for family in smoother.variables.values():
            for frame in ("body", "world"):
                smoother.covariance(smoother.keys(family)[0], frame=frame)
