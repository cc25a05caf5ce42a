"""`factree solve`"""

from pathlib import Path
from typing import Annotated, Any, Literal

import click

import factree
from factree.choices import Device, LinearSolver, Method, OrderingMethod, Robust
from factree.cli.declare import Argument, Option
from factree.cli.options import (
    AsJson,
    Dialect,
    FormatOption,
    Initialize,
    MaxIterations,
    RepairInformation,
    RobustFlag,
    SkipUnknown,
)


def _integers(offsets: str | None) -> list[int] | None:
    try:
        return None if offsets is None else [int(word) for word in offsets.split(",")]
    except ValueError:
        raise click.BadParameter("--offsets takes integers between commas.") from None


def solve(
    files: Annotated[
        list[Path],
        Argument(
            help="A COLMAP folder, or a g2o, TORO, iSAM, .pyfg, Open3D, BAL or Bundler file. "
            "Several robots' files are solved as one graph."
        ),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the solved graph here.")
    ] = None,
    format: FormatOption = None,
    covariances: Annotated[
        Path | None, Option(help="Write each variable's covariance here, as CSV.")
    ] = None,
    frame: Annotated[
        Literal["body", "world"], Option(help="The axes of the covariances.")
    ] = "body",
    plot: Annotated[
        Path | None,
        Option(help="Draw the map before and after, and the fit, in this PNG, SVG or PDF."),
    ] = None,
    as_json: AsJson = False,
    linear_solver: Annotated[
        LinearSolver,
        Option(help="How each step is found."),
    ] = "auto",
    ordering: Annotated[OrderingMethod, Option(help="The order of elimination.")] = "auto",
    method: Annotated[
        Method,
        Option(help="How a failed step is shortened."),
    ] = "levenberg-marquardt",
    initialize: Initialize = True,
    max_iterations: MaxIterations = None,
    tolerance: Annotated[
        float | None,
        Option(help="Stop when a step promises less than this part of the cost."),
    ] = None,
    robust: RobustFlag = False,
    robust_method: Annotated[
        Robust | None, Option(help="Reject false factors by this method, not the best one.")
    ] = None,
    trust_odometry: Annotated[
        bool, Option(help="With --robust, never reject a step between successive poses.")
    ] = True,
    dialect: Dialect = None,
    skip_unknown: SkipUnknown = False,
    repair_information: RepairInformation = False,
    offsets: Annotated[
        str | None, Option(help="What to add to the ids of each file, as in 0,1000,0.")
    ] = None,
    same_frame: Annotated[
        bool | None,
        Option(
            "--same-frame/--own-frames",
            help="Keep every file's anchor, or let a file's only prior yield wherever it is.",
        ),
    ] = None,
    threads: Annotated[int | None, Option(min=1, help="Default: all cores, up to 16.")] = None,
    device: Annotated[Device, Option(help="Where to iterate. cuda needs CuPy.")] = "cpu",
    mpi: Annotated[
        bool, Option("--mpi", help="Split a bundle adjustment between the ranks of mpiexec.")
    ] = False,
    checkpoint: Annotated[
        Path | None, Option(help="With --mpi, save progress here, and resume if it exists.")
    ] = None,
    checkpoint_seconds: Annotated[
        float, Option(min=0, help="The least time between two checkpoints.")
    ] = 60.0,
) -> None:
    """Find the optimum of a graph file. Exits with 3, writing only --plot, if that fails."""
    options: dict[str, Any] = {
        "method": method,
        "linear_solver": linear_solver,
        "ordering": ordering,
        "initialize": initialize,
        "max_iterations": max_iterations,
        "tolerance": tolerance,
        "threads": threads,
        "device": device,
        "robust": robust_method or robust,
        "trusted": None if trust_odometry else [],
    }
    if mpi:
        from factree.cli.solve_on_ranks import solve_on_ranks

        whole = {"--covariances": covariances, "--plot": plot, "--robust": options["robust"]}
        whole |= {"--offsets": offsets, "a second file": files[1:]}
        options |= {"checkpoint": checkpoint, "checkpoint_seconds": checkpoint_seconds}
        refused = [name for name, value in whole.items() if value]
        solve_on_ranks(files[0], output, format, as_json, refused, **options)
        return
    if checkpoint is not None:
        raise click.BadParameter("--checkpoint needs --mpi, which also runs without mpiexec.")

    from factree.cli import summary
    from factree.cli.outputs import Outputs

    outputs = Outputs(output, format, covariances, frame, plot)
    outputs.check(files)
    graph = factree.read(
        files,
        dialect=dialect,
        skip_unknown=skip_unknown,
        repair_information=repair_information,
        offsets=_integers(offsets),
        same_frame=same_frame,
    )
    outputs.prepare(graph)
    with summary.progress(graph.notes if as_json else ()) as show:
        solution = factree.solve(graph, callback=show, **options)
    text = (summary.as_json if as_json else summary.as_text)(files, graph, solution, output)
    outputs.write(graph, solution)
    summary.conclude(text, solution, output)
