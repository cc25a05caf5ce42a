"""`factree simulate`"""

import sys
from pathlib import Path
from typing import Annotated, Any

import click

import factree
from factree.cli.declare import Option
from factree.cli.options import check_output


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def simulate(
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    truth: Annotated[
        Path | None, Option(help="Write the same graph with the true values here.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same file.")] = 0,
    poses: Annotated[
        int | None, Option(min=1, help="The length of the trajectory. Default: 1000.")
    ] = None,
    dimensions: Annotated[
        int | None, Option(min=2, max=3, help="2 for SE(2), the default; 3 for SE(3).")
    ] = None,
    window: Annotated[
        int | None,
        Option(min=0, help="Loops close on at most this many poses back. Default: 100."),
    ] = None,
    translation_sigma: Annotated[
        float | None, Option(help="Of each measurement, in metres. Default: 0.05.")
    ] = None,
    rotation_sigma: Annotated[
        float | None, Option(help="Of each measurement, in radians. Default: 0.01.")
    ] = None,
    cameras: Annotated[
        int | None, Option(min=2, help="Simulate bundle adjustment, with this many cameras.")
    ] = None,
    points: Annotated[int | None, Option(min=1, help="Default: 500 a camera.")] = None,
    track_length: Annotated[
        float | None, Option(help="A point's mean count of observations. Default: 5.")
    ] = None,
    pixel_sigma: Annotated[
        float | None, Option(help="The noise of each coordinate. Default: 1.")
    ] = None,
    start_error: Annotated[
        float | None, Option(help="How far off the start is, in pixels (RMS). Default: 10.")
    ] = None,
) -> None:
    """Write a simulated pose graph or, with --cameras, a bundle adjustment problem."""
    for path in filter(None, (output, truth)):
        check_output(path)
    if truth is not None and truth.resolve() == output.resolve():
        raise click.BadParameter("--truth and --output must be different files.")
    drive = _given(
        dimensions=dimensions,
        window=window,
        translation_sigma=translation_sigma,
        rotation_sigma=rotation_sigma,
    )
    bundle = _given(
        points=points, track_length=track_length, pixel_sigma=pixel_sigma, start_error=start_error
    )
    if stray := bundle if cameras is None else _given(poses=poses) | drive:
        clash = "needs" if cameras is None else "is for pose graphs, and does not go with"
        raise click.BadParameter(f"--{next(iter(stray)).replace('_', '-')} {clash} --cameras.")
    true_values: dict[str, Any] = {}
    if cameras is None:
        graph, true_values["pose"] = factree.simulate_pose_graph(poses or 1000, **drive, seed=seed)
    else:
        graph, true_values["camera"], true_values["point"] = factree.simulate_bundle(
            cameras, **bundle, seed=seed
        )
    factree.write(output, graph)
    counts = ", ".join(f"{len(values):,} {name}s" for name, values in true_values.items())
    factors = f"{graph.factor_count:,} {'edges' if cameras is None else 'observations'}"
    print(f"Wrote {counts} and {factors} to {output}.", file=sys.stderr)
    if truth is not None:
        for name, values in true_values.items():
            graph.set(graph.keys(name), values)
        factree.write(truth, graph)
