"""`factree inspect`"""

import json
from pathlib import Path
from typing import Annotated

import factree
from factree.cli.declare import Argument, Option
from factree.cli.options import AsJson, Dialect, RepairInformation, SkipUnknown


def inspect(
    file: Annotated[Path, Argument(help="A graph or discrete model, plain or compressed.")],
    as_json: AsJson = False,
    worst: Annotated[int, Option(min=0, help="How many of the worst factors to list.")] = 5,
    solve: Annotated[
        bool, Option(help="Judge the fit at the optimum, not at the file's values.")
    ] = True,
    dialect: Dialect = None,
    skip_unknown: SkipUnknown = False,
    repair_information: RepairInformation = False,
) -> None:
    """Show a graph's structure, what each ordering costs, and how well its factors agree."""
    from factree.io.discrete.formats import format_of

    if format_of(file):
        from factree.cli.inspect_discrete import describe

        report, text = describe(file)
        print(json.dumps(report) if as_json else text)
        return

    from factree.cli import survey

    graph = factree.read(
        file, dialect=dialect, skip_unknown=skip_unknown, repair_information=repair_information
    )
    report = {"file": str(file), **survey.survey(graph, worst, solve)}
    print(json.dumps(report) if as_json else survey.as_text(report))
