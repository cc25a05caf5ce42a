"""`solve`, `read` and `write`: they check their options and load what the job needs."""

import logging
import os
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from factree.choices import Device, Dialect, Format, LinearSolver, Method
from factree.errors import InvalidValueError, VariableTypeError
from factree.jit import host
from factree.model.graph import Graph, require_graph

if TYPE_CHECKING:
    from factree.batch.solution import Solution
    from factree.batch.trust_region import Iteration
    from factree.incremental.smoother import Smoother
    from factree.model.ordering import OrderingLike


def solve(
    graph: Graph,
    *,
    method: Method = "levenberg-marquardt",
    linear_solver: LinearSolver = "auto",
    ordering: "OrderingLike" = "auto",
    initialize: bool = True,
    max_iterations: int | None = None,
    tolerance: float | None = None,
    callback: "Callable[[Iteration], object] | None" = None,
    threads: int | None = None,
    device: Device = "cpu",
) -> "Solution":
    """Find the values of least cost. The graph is left as it is.

    `initialize=False` starts from the graph's values as they are, and tries no other start.
    The solve has converged when no step promises more than `tolerance` times the cost; the default
    goes from 1e-14 for a few unknowns to 1e-6 for thousands, and that of `max_iterations` from
    2,000 to 200. `callback` gets each `Iteration`, and stops the solve by returning True.
    The count of `threads` never changes the result.
    `device="cuda"` iterates on an NVIDIA GPU, through CuPy, or raises an error that says why not.
    """
    from factree.batch.methods import METHODS
    from factree.batch.solver import solve_batch

    require_graph(graph)
    if method not in METHODS:
        raise InvalidValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    if linear_solver not in get_args(LinearSolver):
        names = ", ".join(get_args(LinearSolver))
        raise InvalidValueError(f"linear_solver must be one of {names}, not {linear_solver!r}.")
    if max_iterations is not None and not (
        isinstance(max_iterations, Integral) and max_iterations >= 0
    ):
        raise InvalidValueError(f"max_iterations must be a count, not {max_iterations!r}.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
        raise InvalidValueError(f"tolerance must be at least 0 and below 1, not {tolerance!r}.")
    if callback is not None and not callable(callback):
        raise InvalidValueError(f"callback must be a function, not {callback!r}.")
    if device not in get_args(Device):
        raise InvalidValueError(f"device must be cpu or cuda, not {device!r}.")
    threads = host.thread_count(threads)
    options = method, linear_solver, ordering, initialize, max_iterations, tolerance, callback
    if device == "cpu":
        return solve_batch(graph, *options, threads)

    from factree.cuda.device import gpu

    with gpu(linear_solver, ordering) as place:
        return solve_batch(graph, *options, threads, place)


def read(
    path: str | os.PathLike[str],
    *,
    dialect: Dialect | None = None,
    skip_unknown: bool = False,
    repair_information: bool = False,
) -> Graph:
    """Read a COLMAP folder, or a g2o, TORO, iSAM, BAL or Bundler file (also .gz, .bz2, .xz).

    Its families are `graph.variables["pose"]`, `["point"]` and `["camera"]`, as far as it has them.
    `graph.notes` says what was assumed.
    `skip_unknown` leaves out unknown records, and `repair_information` sets the negative
    eigenvalues of indefinite information matrices to zero; either is an error otherwise.
    """
    from factree.io.formats import read_graph

    return read_graph(Path(path), dialect, skip_unknown, repair_information)


def write(
    path: str | os.PathLike[str],
    graph: Graph,
    solution: "Solution | None" = None,
    *,
    format: Format | None = None,
) -> list[str]:
    """Write a graph, with the solution's values in place of its own if one is given.

    Without `format`, the name decides: .g2o, .bal, .out for Bundler, a folder for COLMAP, and
    otherwise the graph's own format. A name that ends in .gz, .bz2 or .xz is compressed.
    A factor or camera that the format cannot hold is an error. What else it cannot carry is
    returned, and logged as a warning.
    """
    from factree.batch.solution import Solution
    from factree.io.formats import choose_format, write_graph
    from factree.model.problem import Problem

    require_graph(graph)
    chosen, problem = choose_format(Path(path), graph, format), Problem.of(graph)
    if solution is not None:
        if not isinstance(solution, Solution):
            raise VariableTypeError(f"Expected an ft.Solution, not {type(solution).__name__}.")
        problem = solution.applied_to(problem)
    notes = write_graph(Path(path), problem, graph.source, chosen)
    for note in notes:
        logging.getLogger("factree").warning("%s: %s", path, note)
    return notes


def save(path: str | os.PathLike[str], item: "Graph | Solution | Smoother") -> None:
    """Write a graph, solution or smoother in factree's own format, which holds all of it."""
    from factree.io import archive

    archive.save(Path(path), item)


def load(path: str | os.PathLike[str], *, factors: Iterable[Any] = ()) -> Any:
    """Read what `save` wrote. No code is loaded from the file.

    `factors` are the factor functions, variable types and losses of your own that it uses. Each
    factor is found by its name, and must give the residuals that it gave when it was saved.
    """
    from factree.io import archive

    return archive.load(Path(path), factors)
