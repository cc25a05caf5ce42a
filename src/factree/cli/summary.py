"""What `factree solve` shows while it works and when it is done."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from factree.batch.solution import Solution
from factree.batch.trust_region import Iteration
from factree.batch.viewing import count_points_behind
from factree.model.graph import Graph

_STARTS = {
    "guess": "the file's guess",
    "relaxation": "a linear relaxation, which cost less than the file's guess",
    "growth": "a second attempt that grew the map from its anchor",
}


def _line(iteration: Iteration) -> str:
    return (
        f"iteration {iteration.number}: cost {iteration.cost:.7g} after {iteration.seconds:.2f} s"
    )


@contextmanager
def progress() -> Iterator[Callable[[Iteration], None]]:
    """A callback that shows each iteration: on one live line in a terminal, else line by line."""
    if not sys.stderr.isatty():
        yield lambda iteration: print(_line(iteration), file=sys.stderr)
        return
    from rich.console import Console

    with Console(stderr=True).status("analysing and initialising") as status:
        yield lambda iteration: status.update(_line(iteration))


def counts(graph: Graph) -> tuple[dict[str, int], dict[str, int]]:
    factors: dict[str, int] = {}
    for handle in graph.factors:
        factors[handle.name] = factors.get(handle.name, 0) + len(handle)
    return {name: table.count for name, table in graph.tables.items()}, factors


def as_json(file: Path, graph: Graph, solution: Solution, output: Path | None) -> str:
    variables, factors = counts(graph)
    return json.dumps(
        {
            "file": str(file),
            "variables": variables,
            "factors": factors,
            "notes": graph.notes,
            "initial_cost": solution.initial_cost if math.isfinite(solution.initial_cost) else None,
            "cost": solution.cost,
            "converged": solution.converged,
            "reason": solution.reason,
            "iterations": solution.iterations,
            "start": solution.start,
            "linear_solver": solution.linear_solver,
            "points_behind": count_points_behind(solution.problem, solution.values),
            "seconds": solution.times,
            "output": output and str(output),
        }
    )


def as_text(file: Path, graph: Graph, solution: Solution, output: Path | None) -> str:
    variables, factors = counts(graph)
    phases = ", ".join(f"{name} {1e3 * seconds:,.1f}" for name, seconds in solution.times.items())
    state = "converged" if solution.converged else "DID NOT CONVERGE"
    behind = count_points_behind(solution.problem, solution.values)
    rows = [
        ("file", str(file)),
        (
            "variables",
            ", ".join(
                f"{n:,} {name} ({graph.variables[name].space})" for name, n in variables.items()
            ),
        ),
        ("factors", ", ".join(f"{count:,} {name}" for name, count in factors.items()) or "none"),
        *(("note", note) for note in graph.notes),
        ("start", _STARTS[solution.start]),
        ("solver", solution.linear_solver),
        *(
            []
            if behind is None
            else [("behind", f"{behind:,} points are behind a camera that sees them")]
        ),
        ("cost", f"{solution.initial_cost:.7g} -> {solution.cost:.7g}"),
        ("result", f"{state} after {solution.iterations} iterations: {solution.reason}"),
        ("time", f"{1e3 * sum(solution.times.values()):,.1f} ms ({phases})"),
        *([("wrote", str(output))] if output else []),
    ]
    return "\n".join(f"{label:<10} {text}" for label, text in rows)
