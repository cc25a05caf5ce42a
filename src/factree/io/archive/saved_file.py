"""What `ft.save` writes: a graph, a solution or a smoother.

Factors, types and losses are stored by name, and never as code.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from factree.batch.constraints import Constraints, without_constraints
from factree.batch.solution import Solution
from factree.core.graph import Graph, constraint_names
from factree.core.problem import Batch, Problem
from factree.core.rebuild import add_factors, graph_from
from factree.errors import VariableTypeError
from factree.io.archive.catalog import Catalog
from factree.io.archive.container import SAVED_FILE, require
from factree.io.archive.graph import Arrays, describe_graph, restore_graph
from factree.io.archive.history import history_from, history_rows
from factree.runtime import host
from factree.runtime.arrays import Floats


def _solution_parts(solution: Solution) -> tuple[Graph, Arrays, dict[str, Any]]:
    arrays: Arrays = {
        "values": solution.values,
        "guess": solution.guess,
        "history": history_rows(solution.history),
    }
    if solution.converged_variables is not None and not solution.converged:
        arrays["converged_variables"] = solution.converged_variables.astype(np.uint8)
    names = "cost", "converged", "reason", "times", "start", "linear_solver"
    numbers = {name: getattr(solution, name) for name in names}
    if solution.rank_count > 1:
        numbers["part"] = solution.rank_count, solution.initial_cost
    graph = graph_from(solution.problem)
    if solution.robust:
        kept = {key: group.count for key, group in graph.groups.items()}
        add_factors(graph, solution.rejected_batches)
        numbers |= {"robust": solution.robust, "kept": [kept.get(key, 0) for key in graph.groups]}
    if constraints := solution.constraints:
        add_factors(graph, constraints.multipliers)
        arrays["is_converged"] = constraints.is_converged
        for number, (batch, multipliers) in enumerate(constraints.multipliers.items()):
            arrays[f"constraints{number}.multipliers"] = multipliers
            arrays[f"constraints{number}.weights"] = constraints.weights[batch]
    if solution.uncorroborated_batches:
        numbers["uncorroborated"] = [
            (run, batch.rows_in_group.searchsorted(some.rows_in_group).tolist())
            for some in solution.uncorroborated_batches
            for run, batch in enumerate(solution.problem.batches)
            if batch.group is some.group
        ]
    return graph, arrays, numbers


def _some_of(problem: Problem, run: int, rows: list[int]) -> Batch:
    is_listed = np.isin(np.arange(problem.batches[run].count), rows)
    require(0 < is_listed.sum() == len(rows), "its list of uncorroborated closures")
    return problem.batches[run].take(np.flatnonzero(is_listed))


def _constraints_from(problem: Problem, arrays: Arrays) -> Constraints:
    batches = [batch for batch in problem.batches if batch.form.constraint]

    def by_batch(name: str) -> dict[Batch, Floats]:
        return {
            batch: arrays[f"constraints{number}.{name}"]
            .astype(np.float64)
            .reshape(batch.count, batch.form.residual.size)
            for number, batch in enumerate(batches)
        }

    is_converged = arrays["is_converged"].astype(np.bool_).reshape(problem.flags.shape)
    return Constraints(by_batch("multipliers"), by_batch("weights"), is_converged)


def _solution_from(graph: Graph, arrays: Arrays, numbers: dict[str, Any]) -> Solution:
    problem = Problem.of(graph, takes_constraints=True)
    if "is_converged" in arrays or constraint_names(graph):
        numbers["constraints"] = _constraints_from(problem, arrays)
        problem = without_constraints(problem)
    values, guess = (
        arrays[name].astype(np.float64).reshape(problem.values.shape)
        for name in ("values", "guess")
    )
    if "converged_variables" in arrays:
        shape = problem.flags.shape
        numbers["converged_variables"] = arrays["converged_variables"].reshape(shape) != 0
    part = numbers.pop("part", None)
    numbers["cost"] = float(numbers["cost"])
    if "kept" in numbers:  # of each batch, the rejected factors come last
        cuts = [
            (batch.take(rows[:count]), batch.take(rows[count:]))
            for batch, count in zip(problem.batches, numbers.pop("kept"), strict=True)
            for rows in [np.arange(batch.count)]
        ]
        problem = replace(problem, batches=[kept for kept, _ in cuts if kept.count])
        numbers["rejected_batches"] = tuple(rejected for _, rejected in cuts if rejected.count)
    listed = numbers.pop("uncorroborated", ())
    numbers["uncorroborated_batches"] = tuple(_some_of(problem, *some) for some in listed)
    solution = Solution(
        history=history_from(arrays["history"]),
        problem=problem,
        threads=host.thread_count(),
        analysis=None,
        values=values,
        guess=guess,
        **numbers,
    )
    texts = solution.reason, solution.start, solution.linear_solver, solution.robust or ""
    require(all(isinstance(text, str) for text in texts), "its outcome")
    require(all(isinstance(seconds, float) for seconds in solution.times.values()), "its timing")
    require(np.isfinite(values).all(), "a value")
    return solution.as_part(int(part[0]), float(part[1])) if part else solution


def save(path: Path, item: object) -> None:
    if isinstance(item, Graph):
        kind = "graph"
        graph = item
        arrays = Arrays()
        numbers = dict[str, Any]()
    elif isinstance(item, Solution):
        kind = "solution"
        graph, arrays, numbers = _solution_parts(item)
    else:
        from factree.incremental.smoother import Smoother

        if not isinstance(item, Smoother):
            raise VariableTypeError(
                f"Only a graph, solution or smoother is saved, not {type(item).__name__}."
            )
        kind = "smoother"
        graph, arrays, numbers = item.__getstate__()
    header = {"kind": kind, "graph": describe_graph(graph, arrays), f"{kind}_numbers": numbers}
    SAVED_FILE.write(path, header, arrays.items())


def load(path: Path, own: Iterable[Any]) -> Any:
    catalog = Catalog(own)
    host.require_memory(2 * path.stat().st_size, f"{path}: loading it")
    with SAVED_FILE.reading(path) as (header, stored):
        arrays = dict(stored)
        graph = restore_graph(header["graph"], arrays, catalog)
        if header["kind"] == "graph":
            return graph
        if header["kind"] == "solution":
            return _solution_from(graph, arrays, header["solution_numbers"])
        from factree.incremental.smoother import Smoother

        smoother = Smoother()
        smoother.__setstate__((graph, arrays, header["smoother_numbers"]))
        return smoother
