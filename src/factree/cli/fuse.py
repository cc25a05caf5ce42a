"""`factree fuse`"""

import json
import sys
from pathlib import Path
from typing import Annotated

import click

import factree
from factree.cli.declare import Argument, Option
from factree.cli.options import NOT_CONVERGED, AsJson, check_apart, check_place

Topic = Annotated[str | None, Option(metavar="TOPIC", help="The topic to use, or none.")]
Triple = tuple[float, float, float]


def fuse(
    log: Annotated[Path, Argument(help="A ROS 1 or ROS 2 bag, or a EuRoC folder.")],
    output: Annotated[
        list[Path] | None,
        Option(
            "--output",
            "-o",
            help="A .tum, .csv, .geojson, .png or .html file. May be repeated.",
        ),
    ] = None,
    origin: Annotated[
        Triple | None,
        Option(metavar="LAT LON ALT", help="Of east, north and up. Default: the first fix."),
    ] = None,
    as_json: AsJson = False,
    imu: Topic = None,
    gnss: Topic = None,
    odometry: Topic = None,
    rate: Annotated[float, Option(help="Poses a second.")] = 10.0,
    kalibr: Annotated[Path | None, Option(help="A YAML file with the IMU's noise.")] = None,
    antenna: Annotated[
        Triple | None, Option(metavar="X Y Z", help="Its place in the IMU's frame.")
    ] = None,
) -> None:
    """Fuse a log's IMU, GNSS and wheel odometry into a path."""
    from factree.cli.summary import labelled
    from factree.fusion.report import rows
    from factree.fusion.trajectory import TABLES, output_format

    outputs = output or []
    for file in outputs:
        output_format(file)
        check_place(file)
        check_apart("--output", file, log)
    path = factree.Fusion.from_log(
        log,
        imu=imu,
        gnss=gnss,
        odometry=odometry,
        rate=rate,
        origin=origin,
        antenna=antenna,
        kalibr=kalibr,
    ).solve()
    if "geojson" in map(output_format, outputs):
        path.geodetic()  # for its refusal, before anything is written
    written = [file for file in outputs if path.converged or output_format(file) not in TABLES]
    for file in written:
        path.write(file)
    report = {"log": str(log), **path.report, "outputs": list(map(str, written))}
    lines = [("log", log), *rows(report), *(("wrote", file) for file in written)]
    print(json.dumps(report) if as_json else labelled(lines))
    if not path.converged:
        print("The solve did not converge, so no path was written.", file=sys.stderr)
        raise click.exceptions.Exit(NOT_CONVERGED)
