"""What `factree solve` shows while it works and when it is done."""

import itertools
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import click

from factree.batch.solution import Solution
from factree.cli.options import NOT_CONVERGED
from factree.core.graph import Graph, counts
from factree.core.group import Handle
from factree.core.problem import Batch
from factree.initialize.cheirality import count_points_behind
from factree.nonlinear.minimizer import Iteration

_MOST_NAMED = 5
_STARTS = {
    "rejection": "the map by which false factors were found",
    "guess": "the file's guess",
    "alignment": "the file's guess, each map moved as a whole to where anchors or closures put it",
    "relaxation": "a linear relaxation, which cost less than the file's guess",
    "growth": "a second attempt that grew the map from its anchor",
    "checkpoint": "the checkpoint",
}


class Totals(NamedTuple):
    variables: dict[str, int]
    factors: dict[str, int]
    points_behind: int | None

    @classmethod
    def of(cls, graph: Graph, solution: Solution) -> "Totals":
        return cls(*counts(graph), count_points_behind(solution.problem, solution.values))


def _line(iteration: Iteration) -> str:
    return (
        f"iteration {iteration.number}: cost {iteration.cost:.7g} after {iteration.seconds:.2f} s"
    )


@contextmanager
def progress(notes: Iterable[str] = ()) -> Iterator[Callable[[Iteration], None]]:
    """A callback that shows each iteration: on one live line in a terminal, else line by line."""
    for note in notes:
        print(note, file=sys.stderr)
    if not sys.stderr.isatty():
        yield lambda iteration: print(_line(iteration), file=sys.stderr)
        return
    from rich.console import Console

    with Console(stderr=True).status("analysing and initialising") as status:
        yield lambda iteration: status.update(_line(iteration))


def factor_entries(graph: Graph, batches: Iterable[Batch]) -> Iterator[dict[str, object]]:
    for batch in batches:
        handle = Handle(batch.group, batch.rows_in_group)
        origin = batch.group.key.origin
        ids = zip(*(keys.ids.tolist() for keys in graph.keys_of(handle)), strict=True)
        for row, (index, own) in enumerate(zip(handle.rows.tolist(), ids, strict=True)):
            place = {"file": origin and origin.path, "line": batch.line(row)}
            yield {"factor": handle.name, "index": index, **place, "ids": own}


def factor_listing(batches: Sequence[Batch], what: str) -> str:
    count = sum(batch.count for batch in batches)
    named = (batch.describe(row) for batch in batches for row in range(batch.count))
    lines = [f"{count:,} {what}", *itertools.islice(named, _MOST_NAMED)]
    if count > _MOST_NAMED:
        lines.append("and more, which --json lists")
    return "\n           ".join(lines)


def conclude(text: str, solution: Solution, output: Path | None) -> None:
    """Print the summary, and fail if the solve did."""
    print(text)
    if not solution.converged:
        unwritten = f" {output} was not written." if output else ""
        print(f"error: The solve did not converge: {solution.reason}.{unwritten}", file=sys.stderr)
        raise click.exceptions.Exit(NOT_CONVERGED)


def labelled(rows: Iterable[tuple[str, object]]) -> str:
    return "\n".join(f"{label:<10} {text}" for label, text in rows)


def as_json(
    files: list[Path],
    graph: Graph,
    solution: Solution,
    output: Path | None,
    totals: Totals | None = None,
) -> str:
    variables, factors, behind = totals or Totals.of(graph, solution)
    return json.dumps(
        {
            "file": str(files[0]),
            "files": list(map(str, files)),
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
            "ranks": solution.rank_count,
            "robust": solution.robust,
            "rejected": list(factor_entries(graph, solution.rejected_batches)),
            "uncorroborated": list(factor_entries(graph, solution.uncorroborated_batches)),
            "points_behind": behind,
            "seconds": solution.times,
            "output": str(output) if output and solution.converged else None,
        }
    )


def as_text(
    files: list[Path],
    graph: Graph,
    solution: Solution,
    output: Path | None,
    totals: Totals | None = None,
) -> str:
    variables, factors, behind = totals or Totals.of(graph, solution)
    phases = ", ".join(f"{name} {1e3 * seconds:,.1f}" for name, seconds in solution.times.items())
    state = "converged" if solution.converged else "DID NOT CONVERGE"
    ranks = f" on {solution.rank_count} ranks" * (solution.rank_count > 1)
    families = (f"{n:,} {name} ({graph.variables[name].space})" for name, n in variables.items())
    rows = [
        *(("file", str(file)) for file in files),
        ("variables", ", ".join(families)),
        ("factors", ", ".join(f"{count:,} {name}" for name, count in factors.items()) or "none"),
        *(("note", note) for note in graph.notes),
        ("start", _STARTS.get(solution.start, solution.start)),
        ("solver", solution.linear_solver + ranks),
    ]
    if behind is not None:
        rows.append(("behind", f"{behind:,} points are behind a camera that sees them"))
    if solution.robust:
        what = f"factors, by {solution.robust}"
        rows.append(("rejected", factor_listing(solution.rejected_batches, what)))
    if solution.uncorroborated_batches:
        what = "kept closures decide the map, and nothing corroborates them"
        rows.append(("unchecked", factor_listing(solution.uncorroborated_batches, what)))
    rows += [
        ("cost", f"{solution.initial_cost:.7g} -> {solution.cost:.7g}"),
        ("result", f"{state} after {solution.iterations} iterations: {solution.reason}"),
        ("time", f"{1e3 * sum(solution.times.values()):,.1f} ms ({phases})"),
    ]
    if output and solution.converged:
        rows.append(("wrote", f"{output}{', less what was rejected' * bool(solution.rejected)}"))
    return labelled(rows)
