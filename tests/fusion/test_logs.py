"""Bags and EuRoC folders, real ones too, and the command."""

import gzip
import json
import runpy
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.integrate import trapezoid

import factree as ft
from factree.cli.main import app
from factree.fusion.euroc import read_euroc
from tests.support.places import DATA, ROOT

pytest.importorskip("rosbags")
pytest.importorskip("pymap3d")

from tests.fusion.drives import (
    EPOCH,
    ORIGIN,
    Car,
    husky_outages,
    kitti,
    positions_at,
    rms,
    series_of,
    write_bag,
)

needs_data = pytest.mark.skipif(not DATA.exists(), reason=f"needs {DATA}; set FACTREE_DATA")


def fuse(*arguments):
    return CliRunner().invoke(app, ["fuse", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize("name", ["drive.bag", "sqlite", "mcap"])
def test_a_bag_with_transforms(tmp_path, name):
    car = Car(0, imu_place=(1.5, -0.5, 0.8), antenna=(-1, 0.4, 2))
    drive = car.drive(20, sigma=0.05)
    drive.transforms = [
        ("base_link", "roof", [0, 0, 1], [0, 0, 0, 1]),
        ("roof", "gps", car.antenna - [0, 0, 1], [0, 0, 0, 1]),
        ("base_link", "imu", car.imu_place, car.mounting.as_quat()),
    ]
    drive.fixes[5, 4] = -1
    drive.imu[40, 0] = 0
    bag = write_bag(tmp_path / name, drive)
    result = fuse(bag, "-o", tmp_path / "path.tum", "--origin", *ORIGIN, "--json")
    table = np.loadtxt(tmp_path / "path.tum")
    assert rms(table[:, 1:4] - car.position(table[:, 0] - EPOCH)) < 0.1
    report = json.loads(result.stdout)
    assert report["sensors"]["gnss"]["left_out"] == {"no fix": 1}
    assert report["sensors"]["imu"]["left_out"] == {"stray stamp": 1}
    assert "Not read: /chatter." in report["notes"]
    assert "antenna" not in report["estimated"]


@pytest.mark.parametrize("gnss", ["/fix", "none"])
def test_a_picture(tmp_path, gnss):
    pytest.importorskip("matplotlib")
    drive = Car(1).drive(6)
    drive.fixes[4, 1] += 1e4
    fuse(write_bag(tmp_path / "a.bag", drive), "--gnss", gnss, "-o", tmp_path / "a.svg")
    text = (tmp_path / "a.svg").read_text()
    assert "path (61)" in text
    assert ["fixes (10)" in text, "rejected (1)" in text] == [gnss != "none"] * 2


def test_topics_are_chosen_by_name(tmp_path):
    bag = write_bag(tmp_path / "a.bag", Car(1).drive(5), topics=("/imu/raw", "/imu/data"))
    with pytest.raises(ft.FormatError, match="several imu topics: /imu/data, /imu/raw"):
        fuse(bag)
    with pytest.raises(ft.FormatError, match="no gnss topic /odom"):
        fuse(bag, "--imu", "imu/raw", "--gnss", "/odom")
    text = fuse(bag, "--imu", "imu/raw", "--gnss", "none").stdout
    assert "/imu/raw: used 250" in text
    assert "Not read: /chatter, /fix, /imu/data." in text


def test_odometry_without_a_twist(tmp_path):
    drive = Car(2).drive(5)
    drive.imu = drive.fixes = None
    with_twist, without = (
        ft.Fusion.from_log(write_bag(tmp_path / f"{twist}.bag", drive, twist=twist)).solve()
        for twist in (True, False)
    )
    assert np.linalg.norm(with_twist.poses.translation[-1] - without.poses.translation[-1]) < 1


def test_damaged_bags_are_refused(tmp_path):
    drive = Car(3).drive(5)
    bag = write_bag(tmp_path / "a.bag", drive)
    bag.write_bytes(bag.read_bytes()[:50_000])
    with pytest.raises(ft.FormatError, match="cut short"):
        fuse(bag, "-o", tmp_path / "path.tum")
    drive.imu[100:, 0] -= 50
    with pytest.raises(ft.InvalidValueError, match="/imu: the stamps go back from 1700000001"):
        fuse(write_bag(tmp_path / "b.bag", drive), "-o", tmp_path / "path.tum")
    assert not (tmp_path / "path.tum").exists()


def test_kalibr_overrides_the_noise(tmp_path):
    file = tmp_path / "imu.yaml"
    text = "imu0:\n  accelerometer_noise_density: 2e-2\n  gyroscope_noise_density: 0.003\n"
    file.write_text(text)
    with pytest.raises(ft.FormatError, match="no accelerometer_random_walk"):
        ft.Fusion(kalibr=file)
    file.write_text(text + "  accelerometer_random_walk: 1e-3\n  gyroscope_random_walk: 1e-5\n")
    report = Car(4).drive(10).fusion(kalibr=file).solve().report
    assert report["sensors"]["imu"]["noise_densities"] == [0.02, 0.003]


def test_euroc_tables_as_spreadsheets_save_them(tmp_path):
    names = ["#timestamp [ns]", *(f"{v}_RS_S_{axis} [unit]" for v in "wa" for axis in "xyz")]
    rows = [names, ["2000000000", "0.1", "0.2", "0.3", "1.5", "2.5", "9.5"]]
    (tmp_path / "imu0").mkdir()

    def read(rows, delimiter=","):
        text = "".join(delimiter.join(row) + "\r\n" for row in rows)
        (tmp_path / "imu0/data.csv").write_text(text, "utf-8-sig")
        series = read_euroc(tmp_path, dict.fromkeys(["imu", "gnss", "odometry"])).series["imu"]
        return [*series.times, *series.rows.ravel()]

    for saved in (
        (rows[1:],),
        ([row[::-1] for row in rows], "\t"),
        ([["Flight 3", "", ""], *rows, [""] * 7],),
        ([[cell.replace(".", ",") for cell in row] for row in rows], ";"),
    ):
        assert read(*saved) == [2, 1.5, 2.5, 9.5, 0.1, 0.2, 0.3]
    for stamp, complaint in (("2,000", "needs 7 values, found 8"), ('"2,000"', "'2,000'")):
        with pytest.raises(ft.FormatError, match=f"data.csv:2: .*{complaint}"):
            read([names, [stamp, *rows[1][1:]]])
    with pytest.raises(ft.FormatError, match="no measurements"):
        read([names])


@needs_data
def test_euroc(tmp_path):
    source = DATA / "imu/euroc_V1_02"
    imu = tmp_path / "mav0/imu0"
    tracker = tmp_path / "mav0/leica0"
    imu.mkdir(parents=True)
    tracker.mkdir()
    shutil.copy(source / "imu0_sensor.yaml", imu / "sensor.yaml")
    (imu / "data.csv").write_bytes(gzip.decompress((source / "imu0.csv.gz").read_bytes()))
    truth = np.loadtxt(source / "groundtruth.csv.gz", delimiter=",")
    np.savetxt(tracker / "data.csv", truth[::20, :4], delimiter=",", header="t", newline="\r\n")
    path = ft.Fusion.from_log(tmp_path).solve()
    inside = (path.times > truth[0, 0] / 1e9) & (path.times < truth[-1, 0] / 1e9)
    expected = positions_at(path.times[inside], truth[:, 0] / 1e9, truth[:, 1:8])
    assert rms(path.poses.translation[inside] - expected[:, :3]) < 0.05
    nearest = truth[(truth[:, 0] / 1e9).searchsorted(path.times[inside])]
    assert rms(path.poses.rotation[inside].local(ft.SO3.from_wxyz(nearest[:, 4:8]))) < 0.1
    with (tracker / "data.csv").open("a") as file:
        file.write("1403715599000000000,0.5")
    with pytest.raises(ft.FormatError, match=r"data.csv:\d+: a row needs 4 values, found 2"):
        ft.Fusion.from_log(tmp_path)


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_kitti_is_as_good_as_the_example(tmp_path, seed):
    example = runpy.run_path(ROOT / "examples/kitti.py")
    tuned = example["load"](DATA)
    drive, withheld = kitti(DATA, seed)
    path = ft.Fusion.from_log(write_bag(tmp_path / "kitti.bag", drive), origin=ORIGIN).solve()
    errors = positions_at(withheld[:, 0], path.times, path.poses.translation) - withheld[:, 1:]
    assert rms(errors) < example["error"](tuned, example["batch"](tuned).translation)


@needs_data
@pytest.mark.slow
def test_husky_bridges_outages_better_than_dead_reckoning():
    errors, squares, reckoned = husky_outages(DATA)
    assert np.mean(squares < 5.99) > 0.93  # inside the 95% ellipse
    assert squares.mean() > 0.5  # which is not made vast
    assert rms(errors) < rms(reckoned)


@needs_data
def test_jackal_fuses_without_gnss():
    path = ft.Fusion.from_log(DATA / "logs/jackal.bag").solve()
    wheels = series_of(DATA / "logs/jackal.bag")["odometry"]
    driven = trapezoid(wheels.rows[:, 0], wheels.times)
    length = np.linalg.norm(np.diff(path.poses.translation, axis=0), axis=1).sum()
    assert path.converged
    assert length == pytest.approx(driven, rel=0.1)
