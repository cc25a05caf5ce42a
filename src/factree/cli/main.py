"""The entry point. The commands' modules import nothing heavy until one of them runs."""

import gc
import io
import os
import sys
from typing import Annotated

import typer

import factree
from factree.cli.convert import convert
from factree.cli.deform import deform
from factree.cli.fuse import fuse
from factree.cli.infer import infer
from factree.cli.inspect import inspect
from factree.cli.interrupt import end_soon_after_interrupt
from factree.cli.replay import replay
from factree.cli.report import report
from factree.cli.simulate import simulate
from factree.cli.solve import solve
from factree.errors import FactreeError, out_of_memory
from factree.runtime import ahead

_SOLVE = [
    "linear.cholesky._factorize",
    "symbolic.minimum_degree.*",
    "linear.plan.*",
    "linear.cholesky.*",
    "linear.schedule.*",
    "linear.records.sum_rows",
    "symbolic.tree.*",
    "linear.merging.*",
    "symbolic.graph.*",
    "symbolic.forest.*",
]
# What other cores compile while a command first reads its file, the longest first.
_KERNELS = {
    "solve": _SOLVE,
    "inspect": _SOLVE,
    "report": _SOLVE,
    "fuse": _SOLVE,
    "replay": ["incremental.transaction.*", "incremental.queries.*", *_SOLVE[1:]],
    "infer": ["discrete.sweeps.run_cliques"],
}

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
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Solve factor graphs."""
    # Under MPI the ranks already have a core each.
    if "--mpi" not in sys.argv:
        ahead.expect(_KERNELS.get(context.invoked_subcommand or "", []))


for _command in (solve, inspect, report, replay, fuse, infer, convert, deform, simulate):
    # The first sentence, which the list of commands would otherwise cut short.
    app.command(short_help=f"{(_command.__doc__ or '').partition('.')[0]}.")(_command)


@app.command()
def warmup() -> None:
    """Compile the kernels now, so that no later solve has to wait."""
    from factree.cli.warmup import warm_up

    print(warm_up(), file=sys.stderr)


def main() -> None:
    # The command uses no BLAS, whose idle threads would spin on the cores that the solver needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # collections during the imports would cost a tenth of a small job's time
    for stream in (sys.stdout, sys.stderr):  # a name may not be in the terminal's encoding
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    end_soon_after_interrupt()
    try:
        app()
    except FactreeError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}"
        )
    except MemoryError as error:
        sys.exit(f"error: {out_of_memory('This job', error)}")
    finally:
        gc.freeze()
