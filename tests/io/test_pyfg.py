"""PyFactorGraph's text."""

import numpy as np
import pytest

import factree as ft
from tests.io.test_files import assert_g2o_loads, cost
from tests.support.oracles import UNIT, data_file

PLANAR = """\
VERTEX_SE2 0.5 A0 0.0 0.0 0.0
VERTEX_SE2 1.5 A1 1.0 0.0 0.0
VERTEX_SE2 0.25 B0 1.0 4.0 0.0
VERTEX_XY L0 4.0 4.0
VERTEX_SE2:PRIOR 0.5 A0 0.0 0.0 0.5 1.0 0.0 0.0 1.0 0.0 0.25
VERTEX_XY:PRIOR 0.0 L0 4.0 2.0 1.0 0.0 2.0
EDGE_SE2 1.5 A0 A1 2.0 1.0 0.0 2.0 1.0 0.0 2.0 0.0 0.0004
EDGE_SE2_XY 2.5 B0 L0 1.0 0.0 0.5 0.0 1.0
EDGE_RANGE 3.5 A1 B0 5.0 0.25
EDGE_RANGE 4.5 A1 L0 3.0 4.0
"""
PLANAR_COST = (1 + 2 + 2 / 3 + 8 + 4 + 1) / 2
COVARIANCE = (
    "4.0 0.0 0.0 0.0 0.0 0.0 4.0 0.0 0.0 0.0 0.0 4.0 0.0 0.0 0.0 0.01 0.0 0.0 0.01 0.0 0.04"
)
SPATIAL = f"""\
VERTEX_SE3:QUAT 0.0 A0 0.0 0.0 0.0 0.0 0.0 0.0 1.0
VERTEX_SE3:QUAT 1.0 A1 1.0 0.0 0.0 0.0 0.0 0.28 0.96
VERTEX_XYZ L3 0.0 0.0 2.0
VERTEX_SE3:QUAT:PRIOR 0.0 A0 0.0 2.0 0.0 0.0 0.0 0.0 1.0 {COVARIANCE}
VERTEX_XYZ:PRIOR 0.0 L3 0.0 0.0 1.0 1.0 0.0 0.0 1.0 0.0 0.5
EDGE_SE3:QUAT 1.0 A0 A1 1.0 0.0 0.0 0.0 0.0 0.0 1.0 {COVARIANCE}
EDGE_SE3_XYZ 2.0 A0 L3 1.0 0.0 2.0 0.25 0.0 0.0 1.0 0.0 1.0
"""
SPATIAL_COST = (1 + 2 + 0.56**2 / 0.04 + 4) / 2


def read(tmp_path, text):
    (tmp_path / "graph.txt").write_text(text)
    return ft.read(tmp_path / "graph.txt")


@pytest.mark.parametrize(("text", "expected"), [(PLANAR, PLANAR_COST), (SPATIAL, SPATIAL_COST)])
def test_a_file_has_its_cost_and_is_written_back(tmp_path, text, expected):
    graph = read(tmp_path, text)
    assert cost(graph) == pytest.approx(expected)
    ft.save(tmp_path / "saved.ft", graph)
    assert ft.write(tmp_path / "out.pyfg", ft.load(tmp_path / "saved.ft")) == []
    assert sorted((tmp_path / "out.pyfg").read_text().splitlines()) == sorted(text.splitlines())


def test_robots_share_the_family_of_poses(tmp_path):
    assert read(tmp_path, PLANAR).keys("pose").ids.tolist() == [0, 1, 10_000_000]


def test_conversions_to_and_from_g2o(tmp_path):
    graph = read(tmp_path, SPATIAL)
    assert ft.write(tmp_path / "a.g2o", graph) == ["The times are not carried."]
    assert_g2o_loads(tmp_path / "a.g2o", graph, SPATIAL_COST)
    ft.write(tmp_path / "b.pyfg", ft.read(tmp_path / "a.g2o"))
    assert cost(ft.read(tmp_path / "b.pyfg")) == pytest.approx(SPATIAL_COST)
    with pytest.raises(ft.FormatError, match=r"no record for .*EDGE_RANGE.*\.pyfg"):
        ft.write(tmp_path / "c.g2o", read(tmp_path, PLANAR))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("EDGE_RANGE 1 A1 7 3 4", "value 3 of EDGE_RANGE must be a name such as A12, not '7'"),
        ("EDGE_RANGE A1 L0 3 4", "value 1 of EDGE_RANGE must be a finite number"),
        ("EDGE_RANGE 1 A1 L0 3", "cut short"),
        ("EDGE_RANGE 1 A1 L0 3 0.000000", "variance of EDGE_RANGE must be positive"),
        ("EDGE_SE2 1 A0 A1 1 0 0 1 0 0 1 0 0.000000", "not positive definite"),
        ("VERTEX_SE2 1 L5 0 0 0", "start with L"),
        ("VERTEX_XY A5 0 0", "start with L"),
        ("VERTEX_XY L10000000 0 0", "under 10,000,000"),
    ],
)
def test_a_bad_record_is_named_with_its_line(tmp_path, line, complaint):
    with pytest.raises(ft.FormatError, match=f"graph.txt:11: .*{complaint}"):
        read(tmp_path, PLANAR + line)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda g, x: g.add(ft.position(x[0], [1, 2], noise=UNIT)), "no record for the position"),
        (lambda g, x: g.add(ft.range(x[0], x[1], 1.0, noise=UNIT, loss=ft.Huber(1))), "the loss"),
        (lambda g, x: g.set(x[2**40], [0, 0, 0]), "no name for"),
        (
            lambda g, x: g.add(
                ft.prior(x[0], g[x[0]], noise=ft.Noise.information(np.ones((3, 3))))
            ),
            "holds covariances",
        ),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, edit, complaint):
    edit(graph := read(tmp_path, PLANAR), graph.variables["pose"])
    with pytest.raises(ft.FormatError, match=complaint):
        ft.write(tmp_path / "out.pyfg", graph)


def test_an_underwater_run_ends_where_gtsam_does():
    gtsam = pytest.importorskip("gtsam")
    path = data_file("landmarks/goats_15.pyfg")
    factors = gtsam.NonlinearFactorGraph()
    values = gtsam.Values()

    def key(name):
        return gtsam.symbol(name[0], int(name[1:]))

    for tag, *words in map(str.split, path.read_text().splitlines()):
        if tag == "VERTEX_XY":
            values.insert(key(words[0]), np.array(words[1:], float))
        elif tag == "VERTEX_SE2":
            values.insert(key(words[1]), gtsam.Pose2(*map(float, words[2:])))
        else:
            ends = map(key, words[1:3])
            numbers = np.array(words[3:], float)
            if tag == "EDGE_RANGE":
                noise = gtsam.noiseModel.Isotropic.Variance(1, numbers[1])
                factors.add(gtsam.RangeFactor2D(*ends, numbers[0], noise))
            else:
                noise = gtsam.noiseModel.Diagonal.Variances(numbers[[3, 6, 8]])
                factors.add(gtsam.BetweenFactorPose2(*ends, gtsam.Pose2(*numbers[:3]), noise))
    solution = ft.solve(graph := ft.read(path))
    assert (graph.variable_count, graph.factor_count) == (values.size(), factors.size())
    assert solution.initial_cost == pytest.approx(factors.error(values), rel=1e-6)
    theirs = factors.error(gtsam.LevenbergMarquardtOptimizer(factors, values).optimize())
    assert solution.converged
    assert solution.cost <= theirs * 1.001
