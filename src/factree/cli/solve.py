"""`factree solve`"""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import factree
from factree.cli.options import check_output

NOT_CONVERGED = 3


def solve(
    file: Annotated[Path, typer.Argument(help="A g2o, TORO or iSAM file, plain or compressed.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the solved graph here, as g2o.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the summary as one JSON object.")
    ] = False,
    method: Annotated[
        Literal["levenberg-marquardt", "gauss-newton", "dog-leg"],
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
    dialect: Annotated[
        Literal["g2o", "gtsam", "toro", "isam", "covariance"] | None,
        typer.Option(help="What the file's weights mean."),
    ] = None,
    skip_unknown: Annotated[
        bool, typer.Option("--skip-unknown", help="Leave out unknown records.")
    ] = False,
    repair_information: Annotated[
        bool,
        typer.Option(
            "--repair-information", help="Set negative eigenvalues of information matrices to zero."
        ),
    ] = False,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Default: all cores, up to 16.")
    ] = None,
) -> None:
    """Find the optimum of a graph file. Exits with 3, writing nothing, if it does not converge."""
    from factree.cli import summary

    if output is not None:
        check_output(output)
    graph = factree.read(
        file, dialect=dialect, skip_unknown=skip_unknown, repair_information=repair_information
    )
    for note in graph.notes if as_json else ():
        print(note, file=sys.stderr)
    with summary.progress() as show:
        solution = factree.solve(
            graph,
            method=method,
            initialize=initialize,
            max_iterations=max_iterations,
            tolerance=tolerance,
            callback=show,
            threads=threads,
        )
    written = output if solution.converged else None
    if written is not None:
        factree.write(written, graph, solution)
    print((summary.as_json if as_json else summary.as_text)(file, graph, solution, written))
    if not solution.converged:
        unwritten = f" {output} was not written." if output else ""
        print(f"error: The solve did not converge: {solution.reason}.{unwritten}", file=sys.stderr)
        raise typer.Exit(NOT_CONVERGED)
