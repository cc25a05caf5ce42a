"""`factree convert`"""

import sys
from pathlib import Path
from typing import Annotated

import factree
from factree.cli.declare import Argument
from factree.cli.options import Dialect, FormatOption, RepairInformation, SkipUnknown, check_output


def convert(
    source: Annotated[Path, Argument(help="Any file or folder that `solve` reads.")],
    output: Annotated[
        Path,
        Argument(help="A .g2o, .pyfg, .bal, .out, .tum or .kitti file; a COLMAP folder."),
    ],
    format: FormatOption = None,
    dialect: Dialect = None,
    skip_unknown: SkipUnknown = False,
    repair_information: RepairInformation = False,
) -> None:
    """Write a problem in another format, and say what that cannot carry."""
    from factree.io.formats import choose_format

    check_output(output, format)
    graph = factree.read(
        source, dialect=dialect, skip_unknown=skip_unknown, repair_information=repair_information
    )
    for note in graph.notes:
        print(note, file=sys.stderr)
    factree.write(output, graph, format=format)
    counts = f"{graph.variable_count:,} variables and {graph.factor_count:,} factors"
    if choose_format(output, graph, format) in ("tum", "kitti"):
        counts = "the trajectory"
    print(f"Wrote {counts} to {output}.", file=sys.stderr)
