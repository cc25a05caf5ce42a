"""`factree fuse`"""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import click

import factree
from factree.cli.declare import Argument, Option
from factree.cli.options import NOT_CONVERGED, AsJson, check_apart, check_place

Topic = Annotated[str | None, Option(metavar="TOPIC", help="The topic to use, or none.")]
Triple = tuple[float, float, float]


def _numbers(value: Any, digits: int) -> str:
    return " ".join(f"{x:.{digits}g}" for x in (value if isinstance(value, list) else [value]))


def _rows(report: dict[str, Any]) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("log", report["log"])]
    for role, sensor in report["sensors"].items():
        counts = {"used": sensor["used"], "false": len(sensor.get("rejected", ()))}
        counts |= sensor["left_out"] | {"gaps": sensor["gaps"]}
        parts = [f"{reason} {count:,}" for reason, count in counts.items() if count]
        if "fit" in sensor:
            parts.append(f"residuals {sensor['fit']:.2f} sigma RMS")
        rows.append((role, f"{sensor['name']}: {', '.join(parts)}"))
    for name, estimate in report["estimated"].items():
        value = _numbers(estimate["value"], 4)
        rows.append(("estimated", f"{name} {value} (sigma {_numbers(estimate['sigma'], 2)})"))
    if report["origin"]:
        rows.append(("origin", _numbers(report["origin"], 12)))
    path = f"{report['poses']:,} poses of the {report['frame']} over {report['duration']:.1f} s"
    rows += [("path", path), *(("note", note) for note in report["notes"])]
    return rows + [("wrote", name) for name in report["outputs"]]


def fuse(
    log: Annotated[Path, Argument(help="A ROS 1 or ROS 2 bag, or a EuRoC folder.")],
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", help="A .tum, .csv or .geojson file. May be repeated."),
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
    from factree.fusion.trajectory import output_format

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
    written = outputs if path.converged else []
    for file in written:
        path.write(file)
    report = {"log": str(log), **path.report, "outputs": list(map(str, written))}
    print(json.dumps(report) if as_json else labelled(_rows(report)))
    if not path.converged:
        print("The solve did not converge, so nothing was written.", file=sys.stderr)
        raise click.exceptions.Exit(NOT_CONVERGED)
