"""`factree simulate`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

import factree
from factree.cli.options import check_output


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
        check_output(path)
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
