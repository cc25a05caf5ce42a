"""`factree convert`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

import factree
from factree.cli.options import FormatOption, check_output


def convert(
    source: Annotated[Path, typer.Argument(help="Any file or folder that `solve` reads.")],
    output: Annotated[
        Path, typer.Argument(help="Ends in .g2o, .bal or .out (Bundler), or is a COLMAP folder.")
    ],
    format: FormatOption = None,
) -> None:
    """Write a problem in another format, and say what that cannot carry."""
    check_output(output, format)
    graph = factree.read(source)
    for note in graph.notes:
        print(note, file=sys.stderr)
    factree.write(output, graph, format=format)
    counts = f"{graph.variable_count:,} variables and {graph.factor_count:,} factors"
    print(f"Wrote {counts} to {output}.", file=sys.stderr)
