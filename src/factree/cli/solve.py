"""`factree solve`"""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import factree
from factree.choices import Device, LinearSolver, Method
from factree.cli.options import (
    AsJson,
    Dialect,
    FormatOption,
    RepairInformation,
    SkipUnknown,
    check_output,
    check_place,
)

NOT_CONVERGED = 3


def solve(
    file: Annotated[
        Path, typer.Argument(help="A COLMAP folder, or a g2o, TORO, iSAM, BAL or Bundler file.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the solved graph here.")
    ] = None,
    format: FormatOption = None,
    covariances: Annotated[
        Path | None, typer.Option(help="Write each variable's covariance here, as CSV.")
    ] = None,
    frame: Annotated[
        Literal["body", "world"], typer.Option(help="The axes of the covariances.")
    ] = "body",
    as_json: AsJson = False,
    linear_solver: Annotated[
        LinearSolver,
        typer.Option(help="How each step is found."),
    ] = "auto",
    ordering: Annotated[
        Literal[
            "auto", "natural", "minimum-degree", "multiple-minimum-degree", "amd", "colamd", "metis"
        ],
        typer.Option(help="The order of elimination."),
    ] = "auto",
    method: Annotated[
        Method,
        typer.Option(help="How a failed step is shortened."),
    ] = "levenberg-marquardt",
    initialize: Annotated[
        bool, typer.Option(help="Look for a better start than the file's guess.")
    ] = True,
    max_iterations: Annotated[
        int | None, typer.Option(min=0, help="Give up after this many steps.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(help="Stop when a step promises less than this part of the cost."),
    ] = None,
    dialect: Dialect = None,
    skip_unknown: SkipUnknown = False,
    repair_information: RepairInformation = False,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Default: all cores, up to 16.")
    ] = None,
    device: Annotated[Device, typer.Option(help="Where to iterate. cuda needs CuPy.")] = "cpu",
) -> None:
    """Find the optimum of a graph file. Exits with 3, writing nothing, if it does not converge."""
    from factree.batch.viewing import has_free_gauge
    from factree.cli import summary
    from factree.io.formats import choose_format

    if output is not None:
        check_output(output, format)
    if covariances is not None:
        check_place(covariances)
        if covariances.resolve() in (file.resolve(), output and output.resolve()):
            raise typer.BadParameter("--covariances needs a file of its own.")
    graph = factree.read(
        file, dialect=dialect, skip_unknown=skip_unknown, repair_information=repair_information
    )
    if output is not None:
        choose_format(output, graph, format)  # refuses before the solve what it would after
    if covariances is not None and has_free_gauge(graph):
        held = " and the scale by ".join(map(str, factree.fix_gauge(graph)))
        graph.notes.append(f"So that covariances exist, the frame is held by {held}.")
    for note in graph.notes if as_json else ():
        print(note, file=sys.stderr)
    with summary.progress() as show:
        solution = factree.solve(
            graph,
            method=method,
            linear_solver=linear_solver,
            ordering=ordering,
            initialize=initialize,
            max_iterations=max_iterations,
            tolerance=tolerance,
            callback=show,
            threads=threads,
            device=device,
        )
    written = output if solution.converged else None
    blocks = []
    if covariances is not None and solution.converged:  # they may not exist, so find them first
        blocks = [
            (keys, solution.covariance(keys, frame=frame))
            for keys in map(graph.keys, graph.variables)
        ]
    if written is not None:
        factree.write(written, graph, solution, format=format)
    if covariances is not None and solution.converged:
        from factree.io.covariances import write_covariances

        write_covariances(covariances, blocks)
    print((summary.as_json if as_json else summary.as_text)(file, graph, solution, written))
    if not solution.converged:
        unwritten = f" {output} was not written." if output else ""
        print(f"error: The solve did not converge: {solution.reason}.{unwritten}", file=sys.stderr)
        raise typer.Exit(NOT_CONVERGED)
