"""`factree report`"""

import sys
from pathlib import Path
from typing import Annotated, Any

import click

import factree
from factree.cli.declare import Argument, Option
from factree.cli.infer import EvidenceFile, Findings, evidence_of
from factree.cli.options import (
    NOT_CONVERGED,
    Dialect,
    Initialize,
    MaxIterations,
    Normalize,
    RepairInformation,
    RobustFlag,
    SkipUnknown,
    check_apart,
    check_place,
)
from factree.errors import FactreeError, ImpossibleEvidenceError, LimitError


def report(
    file: Annotated[Path, Argument(help="A graph or discrete model, plain or compressed.")],
    output: Annotated[Path, Option("--output", "-o", help="Write the HTML page here.")],
    cloud: Annotated[
        Path | None, Option(help="Draw this PLY file's points under the solved map.")
    ] = None,
    robust: RobustFlag = False,
    initialize: Initialize = True,
    max_iterations: MaxIterations = None,
    dialect: Dialect = None,
    skip_unknown: SkipUnknown = False,
    repair_information: RepairInformation = False,
    findings: Findings = None,
    evidence_file: EvidenceFile = None,
    loopy: Annotated[
        bool, Option("--loopy", help="Approximate the posteriors by belief propagation.")
    ] = False,
    damping: Annotated[float, Option(help="For --loopy: the old message's share.")] = 0.0,
    normalize: Normalize = False,
) -> None:
    """Solve a file and write one page about it. The page is written even if the solve fails."""
    from factree.cli import summary
    from factree.io.discrete.formats import format_of
    from factree.plot.figures import PICTURE_SUFFIXES
    from factree.plot.style import require_matplotlib

    if output.suffix.lower() in PICTURE_SUFFIXES:
        raise click.BadParameter("A report is an HTML page. `factree solve --plot` draws pictures.")
    check_place(output)
    check_apart("--output", output, file, evidence_file, cloud)
    points = None
    if cloud:
        from factree.io.ply import Ply

        points = Ply(cloud).points
    item: Any
    result: Any
    evidence = None
    if format_of(file):
        if robust:
            raise click.BadParameter("--robust is not for discrete models.")
        item = factree.discrete.read(file, normalize=normalize)
        evidence = evidence_of(item, file, findings or [], evidence_file)
        limit = {} if max_iterations is None else {"max_iterations": max_iterations}
        try:
            result = (
                item.propagate(evidence, damping=damping, **limit)
                if loopy
                else item.infer(evidence)
            )
        except LimitError as error:
            result = LimitError(f"{error} --loopy gives approximate ones.")
        except ImpossibleEvidenceError as error:
            result = error
    else:
        if findings or evidence_file or loopy or normalize:
            raise click.BadParameter("Evidence, --loopy and --normalize are for discrete models.")
        require_matplotlib()
        item = factree.read(
            file, dialect=dialect, skip_unknown=skip_unknown, repair_information=repair_information
        )
        try:
            with summary.progress() as show:
                result = factree.solve(
                    item,
                    robust=robust,
                    initialize=initialize,
                    max_iterations=max_iterations,
                    callback=show,
                )
        except FactreeError as error:
            result = error
    factree.plot.report(output, item, result, evidence=evidence, cloud=points, title=str(file))
    print(f"wrote {output}")
    if isinstance(result, FactreeError):
        raise result
    if not getattr(result, "converged", True):
        print("error: It did not converge. The page shows where it stopped.", file=sys.stderr)
        raise click.exceptions.Exit(NOT_CONVERGED)
