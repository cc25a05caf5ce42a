"""`factree solve --mpi`. Only the first rank prints, and all exit with one status."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import factree
from factree.backends.mpi.ranks import Ranks
from factree.batch.solution import Solution
from factree.choices import Format
from factree.cli import summary
from factree.cli.options import NOT_CONVERGED, check_apart, check_output, check_place
from factree.core.graph import Graph
from factree.errors import FactreeError
from factree.io.bundle import POINT
from factree.io.mpi.formats import choose_common_format


@contextlib.contextmanager
def _errors_on_first_rank() -> Iterator[Ranks]:
    """Only the first rank prints an error, on whichever rank it was raised."""
    ranks = Ranks.world()
    if ranks.rank:
        logging.getLogger("factree").setLevel(logging.ERROR)
    try:
        with ranks.together():
            yield ranks
    except (FactreeError, OSError, MemoryError, click.BadParameter) as error:
        if ranks.rank == 0:
            raise
        raise click.exceptions.Exit(getattr(error, "exit_code", 1)) from None


def _totals(ranks: Ranks, graph: Graph, solution: Solution) -> summary.Totals:
    """The readers give each point to one rank, and every other variable to all."""
    parts = ranks.gather(summary.Totals.of(graph, solution))
    return summary.Totals(
        parts[0].variables | {POINT.name: sum(part.variables[POINT.name] for part in parts)},
        dict(sum((Counter(part.factors) for part in parts), Counter())),
        sum(part.points_behind or 0 for part in parts),
    )


def solve_on_ranks(
    file: Path,
    output: Path | None,
    format: Format | None,
    as_json: bool,
    refused: list[str],
    **options: Any,
) -> None:
    """`refused` are the options given that need the whole graph; `options` are `ft.solve`'s."""
    with _errors_on_first_rank() as ranks:
        is_first = ranks.rank == 0
        checkpoint = options["checkpoint"]
        if refused:
            raise click.BadParameter(
                f"{refused[0]} needs the whole graph, so it cannot go with --mpi."
            )
        if checkpoint:
            check_apart("--checkpoint", checkpoint, file, output)
        if is_first and output is not None:
            check_output(output, format)
        if is_first and checkpoint is not None:
            check_place(checkpoint)
        graph = factree.read(file, comm=ranks)
        if output is not None:
            choose_common_format(ranks, output, graph, format)
        notes = graph.notes if as_json else ()
        with summary.progress(notes) if is_first else contextlib.nullcontext() as show:
            solution = factree.solve(graph, comm=ranks, callback=show, **options)
        totals = _totals(ranks, graph, solution)
        if output is not None and solution.converged:
            factree.write(output, graph, solution, format=format, comm=ranks)
    if is_first:
        describe = summary.as_json if as_json else summary.as_text
        summary.conclude(describe([file], graph, solution, output, totals), solution, output)
    elif not solution.converged:
        raise click.exceptions.Exit(NOT_CONVERGED)
