"""The commands and their options. Nothing heavy is imported until one of them runs."""

import errno
import gc
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import factree
from factree.errors import FactreeError

NOT_CONVERGED = 3

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"factree {factree.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Solve factor graphs."""


@app.command()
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
        _check_output(output)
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


@app.command()
def simulate(
    output: Annotated[Path, typer.Option("--output", "-o", help="The g2o file to write.")],
    poses: Annotated[int, typer.Option(min=1, help="The length of the trajectory.")] = 1000,
    dimensions: Annotated[int, typer.Option(min=2, max=3, help="2 for SE(2), 3 for SE(3).")] = 2,
    truth: Annotated[
        Path | None, typer.Option(help="Write the same graph with the true poses here.")
    ] = None,
    window: Annotated[
        int, typer.Option(min=0, help="Loops close on at most this many poses back.")
    ] = 100,
    translation_sigma: Annotated[
        float, typer.Option(help="Of each measurement, in metres.")
    ] = 0.05,
    rotation_sigma: Annotated[float, typer.Option(help="Of each measurement, in radians.")] = 0.01,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same file.")] = 0,
) -> None:
    """Write a simulated pose graph that starts from dead reckoning."""
    for path in filter(None, (output, truth)):
        _check_output(path)
    if truth is not None and truth.resolve() == output.resolve():
        raise typer.BadParameter("--truth and --output must be different files.")
    graph, true_poses = factree.simulate_pose_graph(
        poses,
        dimensions=dimensions,
        window=window,
        translation_sigma=translation_sigma,
        rotation_sigma=rotation_sigma,
        seed=seed,
    )
    factree.write(output, graph)
    print(
        f"Wrote {graph.variable_count:,} poses and {graph.factor_count:,} edges to {output}.",
        file=sys.stderr,
    )
    if truth is not None:
        graph.set(graph.keys("pose"), true_poses)
        factree.write(truth, graph)


@app.command()
def warmup() -> None:
    """Compile the kernels now, so that no later solve has to wait."""
    from factree.cli.warmup import warm_up

    print(warm_up(), file=sys.stderr)


def _check_output(path: Path) -> None:
    """Refuse before the work, not after it."""
    from factree.api import check_output_name

    check_output_name(path)
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "It is a folder", str(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder", str(path.parent))


def main() -> None:
    # The command uses no BLAS, whose idle threads would spin on the cores that the solver needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # collections during the imports would cost a tenth of a small job's time
    try:
        app()
    except FactreeError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}"
        )
    except MemoryError:
        sys.exit("error: There is not enough memory for this job.")
    finally:
        gc.freeze()
