"""The entry point. The commands' modules import nothing heavy until one of them runs."""

import gc
import importlib
import io
import os
import sys
from typing import Any

import click

import factree
from factree.cli.declare import command
from factree.cli.interrupt import INTERRUPTED, end_soon_after_interrupt
from factree.errors import FactreeError, out_of_memory
from factree.runtime import ahead

_COMMANDS = [
    "solve",
    "inspect",
    "report",
    "replay",
    "fuse",
    "infer",
    "convert",
    "deform",
    "simulate",
    "warmup",
]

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
    "infer": ["discrete.sweeps.run_cliques", "symbolic.min_fill.*"],
}


class _Commands(click.Group):
    """Each is the function of its name in the module of its name, which is imported if needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return command(getattr(importlib.import_module(f"factree.cli.{cmd_name}"), cmd_name))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


@click.group(cls=_Commands)
@click.version_option(factree.__version__, message="factree %(version)s", help="Show the version.")
@click.pass_context
def app(context: click.Context) -> None:
    """Solve factor graphs."""
    # Under MPI the ranks already have a core each.
    if "--mpi" not in sys.argv:
        ahead.expect(_KERNELS.get(context.invoked_subcommand or "", []))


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
