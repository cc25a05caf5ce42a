"""`solve`, `read` and `write`: they check their options and load what the job needs."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from factree.choices import Device, Dialect, Format, LinearSolver, Method, Robust, TimeUnit
from factree.core.graph import Graph, constraint_names, refuse_constraints, require_graph
from factree.core.hypotheses import has_hypotheses
from factree.core.problem import Problem
from factree.errors import InvalidValueError, within_memory
from factree.runtime import host

if TYPE_CHECKING:
    from factree.backends.mpi.ranks import Ranks
    from factree.batch.options import Options
    from factree.batch.solution import Solution
    from factree.core.group import Handle
    from factree.core.ordering import OrderingLike
    from factree.incremental.smoother import Smoother
    from factree.nonlinear.minimizer import Iteration
    from factree.robust.start import Solver


@contextlib.contextmanager
def _together(comm: object) -> "Iterator[Ranks]":
    from factree.backends.mpi.ranks import Ranks

    with (ranks := Ranks.of(comm)).together():
        yield ranks


def _check_robust(robust: object, trusted: object, *, is_here: bool) -> None:
    if robust not in (True, False, *get_args(Robust)):
        names = ", ".join(get_args(Robust))
        raise InvalidValueError(f"robust must be True, False or one of {names}, not {robust!r}.")
    if not robust and trusted is not None:
        raise InvalidValueError("Only a robust solve doubts or trusts factors. Ask for one.")
    if robust and not is_here:
        raise InvalidValueError(
            "A robust solve runs on the CPU, in one process. On a GPU or MPI, give the factors a "
            "loss such as ft.Cauchy."
        )


@within_memory("Solving this graph")
def solve(
    graph: Graph,
    *,
    method: Method = "levenberg-marquardt",
    linear_solver: LinearSolver = "auto",
    ordering: "OrderingLike" = "auto",
    initialize: bool = True,
    start: "Solution | None" = None,
    max_iterations: int | None = None,
    tolerance: float | None = None,
    callback: "Callable[[Iteration], object] | None" = None,
    threads: int | None = None,
    robust: bool | Robust = False,
    trusted: "Handle | Sequence[Handle] | None" = None,
    device: Device = "cpu",
    comm: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60.0,
) -> "Solution":
    """Find the values of least cost. The graph is left as it is.

    `initialize=False` starts from the graph's values as they are, and tries no other start.
    `start` is an earlier solution, whose values and multipliers the free variables and the
    constraints then start from.
    The solve has converged when no undamped step gains more than `tolerance` times the part of the
    cost that is noise, in each connected piece. The default goes from 1e-14 for a piece of a few
    unknowns to 1e-6 for thousands, and that of `max_iterations` from 2,000 to 200.
    `callback` gets each `Iteration`, and stops the solve by returning True.
    The count of `threads` never changes the result.
    `robust=True`, or the name of a method, finds false factors and solves without them; see
    `Solution.rejected`. It never rejects those in `trusted`, which by default is the odometry.
    `device="cuda"` iterates on an NVIDIA GPU, through CuPy, or raises an error that says why not.
    With `comm`, a communicator of mpi4py, all its ranks call this, each with its part of the graph.
    They then save to the file `checkpoint` every `checkpoint_seconds`, and resume from it.
    """
    from factree.batch.options import Options
    from factree.batch.solver import solve_batch

    options = Options(
        method, linear_solver, ordering, initialize, max_iterations, tolerance, callback
    )
    if robust is not False or trusted is not None:
        _check_robust(robust, trusted, is_here=device == "cpu" and comm is None)
    given = graph
    if start is not None:
        from factree.batch.solution import require_solution
        from factree.batch.warm_start import started_from

        with contextlib.nullcontext() if comm is None else _together(comm):
            graph = started_from(require_graph(graph), require_solution(start))
    if comm is not None:
        return _solve_on_ranks(
            comm, graph, options, threads, device, checkpoint, checkpoint_seconds
        )
    if checkpoint is not None:
        raise InvalidValueError("checkpoint needs comm. For one process, that is MPI.COMM_SELF.")
    options = options._replace(
        threads=host.thread_count(threads),
        earlier=require_graph(given).analysis,
    )
    options.check()
    if robust or device != "cpu":
        refuse_constraints(graph, "A robust solve" if robust else f"device={device!r}")
    if constraint_names(graph):
        from factree.batch.constrained import solve_constrained

        solution = solve_constrained(graph, options, start)
    elif robust:
        from factree.robust.solver import solve_robustly

        solution = solve_robustly(
            graph, options, robust if isinstance(robust, str) else None, trusted
        )
    elif device != "cpu":
        solution = _solve_on_gpu(graph, options, device)
    else:
        problem = Problem.of(graph)
        options = options._replace(isolates_failures=not has_hypotheses(problem))
        solution = _solve_all_hypotheses(problem, options, solve_batch)
    given.analysis = solution.analysis
    return solution.with_verdict()


def _solve_all_hypotheses(problem: Problem, options: "Options", solve: "Solver") -> "Solution":
    """By one call of `solve`, or with mixtures or switches by several."""
    if not has_hypotheses(problem):
        return solve(problem, options)
    from factree.batch.isolation import solve_isolating_failures
    from factree.robust.mixtures import solve_by_alternation

    alternate = functools.partial(solve_by_alternation, solve=solve)
    return solve_isolating_failures(problem, options, alternate)


def _solve_on_ranks(
    comm: object,
    graph: Graph,
    options: "Options",
    threads: int | None,
    device: str,
    checkpoint: str | os.PathLike[str] | None,
    checkpoint_seconds: float,
) -> "Solution":
    with _together(comm) as ranks:
        from factree.backends.mpi.solver import solve_on_ranks
        from factree.io.archive.checkpoint import CheckpointFile

        if device != "cpu":
            raise InvalidValueError(f"comm cannot be combined with device={device!r}.")
        refuse_constraints(require_graph(graph), "A solve over MPI")
        file = None if checkpoint is None else CheckpointFile(checkpoint, checkpoint_seconds)
        return solve_on_ranks(ranks, require_graph(graph), options, threads, file)


def _solve_on_gpu(graph: Graph, options: "Options", device: str) -> "Solution":
    if device not in get_args(Device):
        raise InvalidValueError(f"device must be cpu or cuda, not {device!r}.")

    from factree.backends.cuda.device import gpu
    from factree.batch.backend import solve_on_device

    with gpu(options.linear_solver, options.ordering) as make_solver:
        return _solve_all_hypotheses(
            Problem.of(graph),
            options,
            lambda problem, own: solve_on_device(problem, own, make_solver),
        )


@within_memory("Reading this file")
def read(
    path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    dialect: Dialect | None = None,
    skip_unknown: bool = False,
    repair_information: bool = False,
    offsets: Sequence[int] | None = None,
    same_frame: bool | None = None,
    comm: Any = None,
) -> Graph:
    """Read a COLMAP folder, or a g2o, TORO, iSAM, PyFactorGraph, Open3D, BAL or Bundler file.

    A file whose name ends in .gz, .bz2 or .xz is decompressed.
    Its families are `graph.variables["pose"]`, `["point"]` and `["camera"]`, as far as it has them.
    `graph.notes` says what was assumed.
    `skip_unknown` leaves out unknown records, and `repair_information` sets the negative
    eigenvalues of indefinite information matrices to zero; either is an error otherwise.
    With `comm`, each of its ranks gets a part of a BAL file or COLMAP model.
    A list of files gives one graph, as `Graph.add` composes them. They share the ids that they both
    use, after each has had its entry of `offsets` added.
    """
    from factree.io.options import ReadOptions

    options = ReadOptions(dialect, skip_unknown, repair_information)
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else list(map(Path, path))
    if len(paths) != 1 or offsets is not None:
        from factree.io.merging import read_together

        if comm is not None:
            raise InvalidValueError("With comm, the ranks read one file, and add no offsets.")
        return read_together(paths, options, offsets, same_frame)
    if comm is not None:
        with _together(comm) as ranks:
            from factree.io.mpi.formats import read_part

            return read_part(ranks, paths[0])

    from factree.io.formats import read_graph

    return read_graph(paths[0], options)


@within_memory("Writing this graph")
def write(
    path: str | os.PathLike[str],
    graph: Graph,
    solution: "Solution | None" = None,
    *,
    format: Format | None = None,
    comm: Any = None,
) -> list[str]:
    """Write a graph, with the solution's values in place of its own if one is given.

    Factors that the solution rejected are left out.
    Without `format`, the name decides: .g2o, .pyfg, .bal, .out for Bundler, a folder for COLMAP,
    .tum or .kitti for the poses alone, and otherwise the graph's own format.
    A name that ends in .gz, .bz2 or .xz is compressed.
    A factor or camera that the format cannot hold is an error. What else it cannot carry is
    returned, and logged as a warning. With `comm`, its ranks' parts become one file or model.
    """
    from factree.batch.solution import problem_at

    if comm is None:
        from factree.io.formats import choose_format, write_graph

        refuse_constraints(require_graph(graph), "ft.write")
        chosen = choose_format(Path(path), require_graph(graph), format)
        problem = problem_at(graph, solution)
        notes = write_graph(Path(path), problem, graph.source, chosen)
        if left_out := graph.factor_count - sum(batch.count for batch in problem.batches):
            notes.append(f"Factors that the solution rejected are left out: {left_out:,}.")
        if solution is not None and solution.rank_count > 1:
            notes.append("The other ranks' parts are not carried. Pass comm= to write them all.")
    else:
        with _together(comm) as ranks:
            from factree.io.mpi.formats import choose_common_format, write_parts

            chosen = choose_common_format(ranks, Path(path), require_graph(graph), format)
            notes = write_parts(
                ranks, Path(path), problem_at(graph, solution), graph.source, chosen
            )
    for note in notes if comm is None or comm.rank == 0 else ():
        logging.getLogger("factree").warning("%s: %s", path, note)
    return notes


@within_memory("Writing this trajectory")
def write_trajectory(
    path: str | os.PathLike[str],
    poses: Any,
    times: Any = None,
    *,
    format: Literal["tum", "kitti"] | None = None,
    time_unit: TimeUnit = "s",
) -> None:
    """Write SE2, SE3 or Sim3 values in TUM's or KITTI's format, which `evo` opens.

    Without `format`, the name must end in .tum or .kitti. TUM's times are written in seconds, and
    count from 0 if none are given. KITTI's format has none. Neither has a scale.
    """
    from factree.io.trajectory import write_poses

    write_poses(Path(path), poses, times, format, time_unit)


@within_memory("Saving this")
def save(path: str | os.PathLike[str], item: "Graph | Solution | Smoother") -> None:
    """Write a graph, solution or smoother in factree's own format, which holds all of it."""
    from factree.io.archive import saved_file

    saved_file.save(Path(path), item)


@within_memory("Loading this file")
def load(path: str | os.PathLike[str], *, factors: Iterable[Any] = ()) -> Any:
    """Read what `save` wrote. No code is loaded from the file.

    `factors` are the factor functions, variable types and losses of your own that it uses. Each
    factor is found by its name, and must give the residuals that it gave when it was saved.
    """
    from factree.io.archive import saved_file

    return saved_file.load(Path(path), factors)
