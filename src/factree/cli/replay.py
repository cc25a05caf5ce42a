"""`factree replay`"""

import json
import time
from pathlib import Path
from typing import Annotated, Literal

import click

import factree
from factree.cli.declare import Argument, Option
from factree.cli.options import AsJson, Dialect, RepairInformation, RobustFlag, SkipUnknown

_REFINEMENTS = 3


def replay(
    file: Annotated[Path, Argument(help="A pose graph file, plain or compressed.")],
    lag: Annotated[int | None, Option(min=1, help="Keep only this many poses.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the graph with the last estimates.")
    ] = None,
    robust: RobustFlag = False,
    as_json: AsJson = False,
    method: Annotated[
        Literal["gauss-newton", "dog-leg"], Option(help="How steps are taken.")
    ] = "gauss-newton",
    linear_solver: Annotated[
        Literal["cholesky", "qr"], Option(help="How each step is found.")
    ] = "cholesky",
    dialect: Dialect = None,
    skip_unknown: SkipUnknown = False,
    repair_information: RepairInformation = False,
) -> None:
    """Feed a file to the smoother pose by pose, and report the latency and the final cost."""
    import numpy as np

    from factree.cli.summary import factor_entries, factor_listing, labelled
    from factree.core.group import Handle
    from factree.incremental.replay import Replay, moments
    from factree.io.formats import check_name

    if output is not None:
        if lag is not None:
            raise click.BadParameter("--output needs every pose, and --lag keeps only the last.")
        check_name(output)
    graph = factree.read(
        file, dialect=dialect, skip_unknown=skip_unknown, repair_information=repair_information
    )
    script = moments(graph)
    for part in (script[:3], script):  # the first round only loads the code
        smoother = factree.Smoother(
            lag_steps=lag, robust=robust, method=method, linear_solver=linear_solver
        )
        player = Replay(smoother)
        seconds = []
        for moment in part:
            began = time.perf_counter()
            player.play(moment)
            seconds.append(time.perf_counter() - began)
    player.finish()
    cost = smoother.cost
    for _ in range(_REFINEMENTS):
        smoother.update()
    rejected = player.rejected()
    if output is not None:
        for batch in rejected:
            graph.remove(Handle(batch.group, batch.rows_in_group))
        for family in smoother.variables.values():
            graph.set(smoother.keys(family), smoother[smoother.keys(family)])
        factree.write(output, graph)
    latency = dict(
        zip(
            ("p50", "p90", "p99", "max"),
            np.percentile(seconds, [50, 90, 99, 100]).tolist(),
            strict=True,
        )
    )
    if as_json:
        report = {
            "file": str(file),
            "notes": graph.notes,
            "steps": len(seconds),
            "seconds": sum(seconds),
            "latency": latency,
        }
        report |= {
            "cost": cost,
            "refined_cost": smoother.cost,
            "skipped": player.skipped,
            "deferred": player.deferred,
            "rejected": list(factor_entries(graph, rejected)),
        }
        print(json.dumps(report))
        return
    rows = [
        ("file", file),
        *(("note", note) for note in graph.notes),
        ("steps", f"{len(seconds):,} in {sum(seconds):.3f} s"),
        ("latency", ", ".join(f"{name} {1e3 * value:.3f} ms" for name, value in latency.items())),
        ("cost", f"{cost:.7g}; {smoother.cost:.7g} after {_REFINEMENTS} empty updates"),
    ]
    if robust:
        what = "factors" if lag is None else "factors in the last window"
        rows.append(("rejected", factor_listing(rejected, what)))
    if player.skipped:
        rows.append(("skipped", f"{player.skipped:,} factors on poses that had left the window"))
    if player.deferred:
        rows.append(("deferred", f"{player.deferred:,} poses, until the graph was anchored"))
    print(labelled(rows))
