"""Reading and writing, against g2o and GTSAM themselves where they are installed."""

import bz2
import gzip
import lzma
import os

import numpy as np
import pytest

import factree as ft
from tests.support.oracles import UNIT, data_file

PLANAR = """\
VERTEX_SE2 0 0 0 0
VERTEX_SE2 1 1.1 0.25 7.5
VERTEX_XY 2 1.5 2.5
EDGE_SE2 0 1 1 0.125 1.5 10 1 0.5 20 2 30
EDGE_SE2_XY 1 2 2.25 -0.5 4 1 5
EDGE_SE2 1 0 -0.5 1 -7.75 1 0 0 1 0 1
EDGE_PRIOR_SE2 1 1 0 1.25 3 0 0 3 0 0
EDGE_PRIOR_SE2_XY 1 1 0.5 2 0.5 2
FIX 0
"""
SIX = "10 1 0 0 2 0 11 0 0 0 1 12 0 0 0 100 5 0 200 0 300"
SPATIAL = f"""\
PARAMS_SE3OFFSET 4 0.1 0 0.2 0 0.6 0 0.8
VERTEX_SE3:QUAT 0 0 0 0 0 0 0 1
VERTEX_SE3:QUAT 1 1 2 3 0.5 0.5 0.5 -0.5
VERTEX_TRACKXYZ 2 1 1 4
EDGE_SE3:QUAT 0 1 1 2.5 3 0.6 0 0 -0.8 {SIX}
EDGE_SE3_TRACKXYZ 1 2 4 0.5 1 2 3 1 0 4 0 5
EDGE_SE3_PRIOR 1 4 1 2 3 0 0 0.28 0.96 {SIX}
FIX 0
"""
SEVEN = " ".join(str(1 + i * (i == j) - 0.9 * (i != j)) for i in range(7) for j in range(i, 7))
SIMILARITIES = f"""\
VERTEX_SIM3:EXPMAP 0 0.1 0 0.2 1 0 0 0.1 500 500 320 240
VERTEX_SIM3:EXPMAP 1 0.3 -0.2 0.1 1 2 3 -0.2 1 1 0 0
EDGE_SIM3:EXPMAP 0 1 0.1 0.1 0.3 0.5 1 2 0.3 {SEVEN}
FIX 0
"""


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="graph.g2o", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return ft.read(tmp_path / name, **options)

    return read_text


def cost(graph):
    return ft.solve(graph, max_iterations=0).initial_cost


def g2o_graph(path):
    g2o = pytest.importorskip("g2opy")
    optimizer = g2o.SparseOptimizer()
    assert optimizer.load(str(path))
    optimizer.initialize_optimization()
    optimizer.compute_active_errors()
    return optimizer


def g2o_cost(path):
    return g2o_graph(path).active_chi2() / 2


def assert_g2o_loads(path, graph, expected_cost):
    theirs = g2o_graph(path)
    counts = len(theirs.vertices()), len(theirs.edges())
    assert counts == (graph.variable_count, graph.factor_count)
    assert theirs.active_chi2() / 2 == pytest.approx(expected_cost, rel=1e-7, abs=1e-12)


def records(text):
    return [[line.split()[0], *map(float, line.split()[1:])] for line in text.splitlines()]


def test_the_cost_of_similarities_is_g2os(read):
    """g2opy has the types but not their tags, so this follows what g2o's reader does."""
    g2o = pytest.importorskip("g2opy")
    rows = records(SIMILARITIES)
    a, b, measured = (
        g2o.Sim3(np.array(n)).inverse() for n in (rows[0][2:9], rows[1][2:9], rows[2][3:10])
    )
    error = (measured * a * b.inverse()).log()
    information = np.zeros((7, 7))
    information[np.triu_indices(7)] = rows[2][10:]
    expected = error @ (information + np.triu(information, 1).T) @ error / 2
    assert cost(read(SIMILARITIES)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("text", [PLANAR, SPATIAL], ids=["2d", "3d"])
def test_the_cost_is_g2os(read, tmp_path, text):
    assert cost(read(text)) == pytest.approx(g2o_cost(tmp_path / "graph.g2o"), rel=1e-9)


@pytest.mark.parametrize(
    "name",
    [
        "dialects/all_types_2d.g2o",
        "dialects/all_types_3d.g2o",
        "dialects/rtabmap_2loops.g2o",
        "dialects/trackxyz_offset.g2o",
        "dialects/klaus3.g2o",
        "landmarks/simulation-pose-landmark.g2o",
    ],
)
def test_g2o_scores_real_files_and_our_output_as_we_do(name, tmp_path):
    graph = ft.read(data_file(name))
    solution = ft.solve(graph)
    ft.write(tmp_path / "out.g2o", graph, solution)
    assert solution.initial_cost == pytest.approx(g2o_cost(data_file(name)), rel=1e-3)
    assert solution.cost == pytest.approx(g2o_cost(tmp_path / "out.g2o"), rel=1e-6, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "is_3d"), [("pose3/smallGrid3D.g2o", True), ("pose2/FR079.g2o", False)]
)
def test_the_gtsam_dialect_has_gtsams_cost(name, is_3d):
    factors, values = pytest.importorskip("gtsam").readG2o(str(data_file(name)), is_3d)
    assert cost(ft.read(data_file(name), dialect="gtsam")) == pytest.approx(
        factors.error(values), rel=1e-5
    )


@pytest.mark.parametrize("text", [PLANAR, SPATIAL, SIMILARITIES], ids=["2d", "3d", "sim3"])
def test_writing_keeps_every_record_and_digit(read, tmp_path, text):
    ft.write(tmp_path / "out.g2o", read(text))
    for written, original in zip(
        records((tmp_path / "out.g2o").read_text()), records(text), strict=True
    ):
        assert written == (pytest.approx(original) if "VERTEX_SIM3" in written[0] else original)


def test_numbers_are_read_exactly_and_written_back(read, tmp_path):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=3000) * 10.0 ** rng.integers(-30, 30, 3000)
    words = [
        format(number, rng.choice([".3f", ".17g", "+.15E", ".25e", "g"])) for number in numbers
    ]
    words += ["5e-324", "1.7976931348623157e308", ".5", "5.", "9007199254740993", "-0"]
    ids = [2**64 - 1 - 2**50 * k for k in range(len(words) // 2)]
    graph = read(
        "".join(
            f"VERTEX_XY {k} {a} {b}\n" for k, a, b in zip(ids, words[::2], words[1::2], strict=True)
        )
    )
    ft.write(tmp_path / "out.g2o", graph)
    for result in (graph, ft.read(tmp_path / "out.g2o")):
        assert result[result.variables["point"][ids]].ravel().tolist() == list(map(float, words))


VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mark": lambda text: "\ufeff" + text,
    "tabs": lambda text: "  " + text.replace(" ", " \t").replace("\n", " \n\n "),
    "comments": lambda text: "# café\n" + text.replace("\n", "# 1 2\n", 5),
    "case": lambda text: text.lower(),
    "reversed": lambda text: "\n".join(text.splitlines()[::-1]),
    "commas": lambda text: text.replace(".", ","),
    "repeated vertex": lambda text: text + text.splitlines()[1],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it(read, variant):
    assert cost(read(VARIANTS[variant](PLANAR))) == pytest.approx(cost(read(PLANAR)), rel=1e-14)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(read, tmp_path, suffix, module):
    packed = module.compress(PLANAR.encode())
    ft.write(tmp_path / f"out.g2o.{suffix}", read(packed, f"é.g2o.{suffix}"))
    assert records(
        module.decompress((tmp_path / f"out.g2o.{suffix}").read_bytes()).decode()
    ) == records(PLANAR)
    with pytest.raises(ft.FormatError, match="cut short"):
        read(packed[:-20], f"cut.g2o.{suffix}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("EDGE_SE2 0 1 1 0 0 1 0", "EDGE_SE2 needs 11 values, found 7. Is the file cut short"),
        ("EDGE_SE2 0 1 1 0 0", "cut short"),
        ("VERTEX_XY 7 1 2 3", "needs 3 values, found 4"),
        ("VERTEX_XY 7 nan 2", "value 2 of VERTEX_XY must be a finite number, not 'nan'"),
        ("VERTEX_XY 7 1e999 2", "too large"),
        ("VERTEX_XY -7 1 2", "must be an id"),
        ("VERTEX_XY 18446744073709551616 1 2", "must be an id"),
        ("VERTEX_XY 7 1,000 2", "group thousands"),
        ("VERTEX_XY,7,1,2", "separated by spaces"),
        ("VERTEX_XY 2 0 0", "another value on line 3"),
        ("VERTEX_XYY 7 1 2", "Did you mean VERTEX_XY"),
        ("VERTEX_SE3:QUAT 7 0 0 0 0 0 0 1", "others are SE2"),
        ("PARAMS_SE3OFFSET 0 0 0 0 0 0 0 0", "no rotation"),
        ("BR 0 2 0.1 1 0 1", "sigma"),
        ("FIX 0 9", "id 9"),
        ("FIX", "needs 1 values"),
        (
            "EDGE_SE2 0 1 1 0 0 1 5 0 1 0 1",
            "1 EDGE_SE2 information matrices are indefinite.*repair_information",
        ),
    ],
)
def test_a_bad_record_is_named_with_its_line(read, line, words):
    with pytest.raises(ft.FormatError, match=f"graph.g2o:10: .*{words}"):
        read(PLANAR + line)


def test_files_that_are_no_graph(read):
    for content, words in [
        (b"", "no vertex"),
        (PLANAR.encode("utf-16"), "UTF-8"),
        (gzip.compress(b"x"), "compressed"),
    ]:
        with pytest.raises(ft.FormatError, match=words):
            read(content)
    with pytest.raises(ft.LimitError, match="a line has over"):
        read("VERTEX_XY " + "1" * (3 << 20))


def test_damaged_files_are_read_or_refused_cleanly(read):
    rng = np.random.default_rng(0)
    outcomes = set()
    for text in (PLANAR, SPATIAL, SIMILARITIES) * 100:
        damaged = bytearray(text.encode())
        for place in rng.integers(len(damaged), size=2):
            damaged[place] = rng.choice(list(b"0123456789 -.e\n#,\xff"))
        try:
            outcomes.add(np.isfinite(ft.solve(read(bytes(damaged)), max_iterations=5).cost))
        except ft.FactreeError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_options_that_leave_things_out_say_so(read):
    graph = read(
        PLANAR + "LASER 1 x\nEDGE_SE2 0 1 1.1 0.25 7.5 1 5 0 1 0 1\n",
        skip_unknown=True,
        repair_information=True,
    )
    assert graph.notes == [
        "Skipped 1 unknown 'LASER' records.",
        "Repaired 1 indefinite EDGE_SE2 matrices.",
    ]
    assert cost(graph) == pytest.approx(cost(read(PLANAR)))


def test_each_part_with_no_anchor_gets_one(read):
    graph = read(
        "EDGE_SE2 5 3 1 0 0\nEDGE_SE2 8 9 1 0 0\nEDGE_SE2 20 21 1 0 0\n"
        "EDGE_PRIOR_SE2 21 4 0 0\nVERTEX_SE2 30 0 0 0\nEDGE_SE2_XY 5 5 0 1"
    )
    poses = graph.keys("pose")
    solution = ft.solve(graph)
    assert poses[graph.is_fixed(poses)].ids.tolist() == [3, 8]
    assert "unit weight" in graph.notes[0]
    assert "Fixed pose[3, 8]" in graph.notes[-1]
    np.testing.assert_allclose(solution[poses].x, [0, -1, 0, 1, 3, 4, 0])
    np.testing.assert_allclose(solution[graph.keys("point")], [[-1, 1]])


@pytest.mark.parametrize(
    ("text", "dialect"),
    [
        ("VERTEX2 0 0 0 0\nEDGE2 0 1 1 0 0 4 2 10 16 0 0", "toro"),
        ("VERTEX 0 0 0 0\nEDGE 0 1 1 0 0 4 2 10 16 0 0", "toro"),
        ("VERTEX2 0 0 0 0\nEDGE2 0 1 1 0 0 4 2 0 10 0 16", "g2o"),
        ("EDGE2 0 1 1 0 0 2 1 0 3 0 4", "isam"),
        ("ODOMETRY 0 1 1 0 0 2 1 0 3 0 4", "isam"),
        (f"ODOMETRY 0 1 1 0 0 {10 / 36} {-2 / 36} 0 {4 / 36} 0 0.0625", "covariance"),
    ],
)
def test_each_dialect_gives_the_same_information(read, tmp_path, text, dialect):
    graph = read(text)
    assert f"dialect {dialect}:" in graph.notes[0]
    ft.write(tmp_path / "out.g2o", graph)
    expected = ["EDGE_SE2", 0, 1, 1, 0, 0, 4, 2, 0, 10, 0, 16]
    assert records((tmp_path / "out.g2o").read_text())[-2] == pytest.approx(expected)


def test_an_open_choice_asks_for_the_dialect(read):
    text = "VERTEX2 0 0 0 0\nVERTEX2 1 0 0 0\nEDGE2 0 1 0 1 0 9 0 2 7 1 1"
    with pytest.raises(ft.FormatError, match=r"dialect=.*toro.*g2o"):
        read(text)
    assert [cost(read(text, dialect=name)) for name in ("toro", "g2o")] == pytest.approx([1, 3.5])


def test_euler_edges_beside_vertices_have_translation_first(read):
    text = f"VERTEX3 0 0 0 0 0 0 0\nVERTEX3 1 0 0 0 0 0 0\nEDGE3 0 1 1 0 0 0 0 0 {SIX}"
    costs = [cost(read(text, dialect=name)) for name in (None, "g2o", "toro", "isam")]
    assert costs == pytest.approx([5, 5, 50, 50])


def test_a_few_bad_matrices_do_not_change_the_dialect(read):
    edges = "EDGE2 0 1 1 0 0 9 0 0 9 0 9\n" * 5 + "EDGE2 0 1 1 0 0 1 5 0 1 0 1\n"
    with pytest.raises(ft.FormatError, match=":7: 1 EDGE_SE2 information matrices are indefinite"):
        read("VERTEX2 0 0 0 0\n" + edges)


def test_landmarks_with_negative_ids_follow_the_poses(read):
    graph = read("VERTEX2 -2 5 0 0\nVERTEX2 1 0 0 0\nVERTEX2 7 1 0 0\nEDGE2 7 -2 3 0 0 4 0 0 4 0 4")
    assert graph[graph.variables["pose"][9]].x == 5
    assert cost(graph) == 2
    assert "each id -k became 7 + k" in graph.notes[0]


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("pose2/FR079_toro.graph", "pose2/FR079.g2o"),
        ("pose3/sphere2500_isam.txt.gz", "pose3/sphere2500.g2o.gz"),
    ],
)
def test_two_formats_of_one_graph_give_one_map(name, twin):
    first, second = (
        ft.solve(g)[g.keys("pose")] for g in map(ft.read, map(data_file, (name, twin)))
    )
    assert abs(first.translation - second.translation).max() < 0.02 * np.ptp(second.translation)


@pytest.mark.parametrize(
    ("name", "variables", "factors", "note"),
    [
        ("pose2/w100.graph", 100, 300, "40 EQUIV"),
        ("pose3/sphere_smallnoise.graph.gz", 2200, 8647, "unit weight"),
        ("landmarks/victoriaPark_reduced_1k.g2o", 1048, 1605, "isam"),
        ("landmarks/torus2000Points_isam.txt.gz", 1093, 3073, "isam"),
        ("landmarks/cityTrees10000_isam.txt.gz", 10100, 14442, "isam"),
        ("landmarks/bearing_range_example.graph", 119, 516, "toro"),
        ("dialects/hdl_graph_slam_gnss.g2o", 666, 1391, ""),
        ("dialects/mcaps_priors.g2o.gz", 559, 6081, ""),
        ("dialects/kimera_rpgo_unordered.g2o", 140, 153, "Fixed"),
        ("dialects/two_robots_1.g2o", 172, 171, "Fixed"),
        ("dialects/gtsam_with_vertices.g2o", 16, 0, ""),
        ("dialects/no_information.g2o", 1088, 1087, "unit weight"),
    ],
)
def test_real_files_are_solved_and_written_whole(name, variables, factors, note, tmp_path):
    graph = ft.read(data_file(name))
    solution = ft.solve(graph)
    notes = ft.write(tmp_path / "out.g2o", graph, solution)
    again = ft.read(tmp_path / "out.g2o")
    assert solution.converged
    assert note in " ".join(graph.notes)
    assert (again.variable_count, again.factor_count) == (variables, factors)
    assert cost(again) == pytest.approx(solution.cost, rel=1e-9, abs=1e-18)
    if "kimera" in name or "two_robots" in name:
        assert "g2o loads none past 2147483647" in notes[-1]
    else:
        assert_g2o_loads(tmp_path / "out.g2o", graph, solution.cost)


def test_a_private_format_is_refused():
    with pytest.raises(ft.FormatError, match="VERTEX_SIM3:QUAT"):
        ft.read(data_file("pose3/sim3_loop.g2o.gz"))


@pytest.mark.parametrize("group", [ft.SE2, ft.SE3, ft.Sim3])
def test_a_graph_built_in_python_keeps_its_cost_to_first_order(group, tmp_path):
    rng = np.random.default_rng(0)
    x = ft.Variables("x", group)
    graph = ft.Graph()
    poses = group.exp(rng.normal(size=(4, group.dim)))
    noise = ft.Noise.sqrt_information(rng.normal(size=(group.dim,) * 2))
    graph.set(x[0:4], poses.retract(rng.normal(0, 1e-4, (4, group.dim))))
    graph.add(ft.between(x[0:3], x[1:4], poses[:3].inverse() @ poses[1:], noise=noise))
    if group is not ft.Sim3:
        graph.add(ft.prior(x[2], poses[2], noise=noise))
    ft.write(tmp_path / "out.g2o", graph)
    assert cost(ft.read(tmp_path / "out.g2o")) == pytest.approx(cost(graph), rel=1e-3)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda g, x: g.add(ft.range(x[0], x[1], 1.0, noise=UNIT)), "no record for the range"),
        (lambda g, x: g.add(ft.prior(x[0], g[x[0]], noise=UNIT, loss=ft.Huber(1))), "Huber"),
        (lambda g, x: g.fix(x[1], components=[0]), "single components"),
        (lambda g, _: g.set(ft.Variables("bias", ft.Scalar)[0], 1.0), "bias"),
        (lambda g, _: g.set(ft.Variables("other", ft.SE2)[1], [0, 0, 0]), "one set of ids"),
    ],
)
def test_what_g2o_cannot_hold_is_refused_and_the_old_file_stays(read, tmp_path, edit, words):
    graph = read(PLANAR)
    edit(graph, graph.variables["pose"])
    with pytest.raises(ft.FormatError, match=words):
        ft.write(tmp_path / "graph.g2o", graph)
    assert (tmp_path / "graph.g2o").read_text() == PLANAR


def test_a_failed_write_leaves_no_trace(read, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    graph = read(PLANAR)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*graph\.g2o"):
        ft.write(tmp_path / "graph.g2o", graph)
    assert [path.read_text() for path in tmp_path.iterdir()] == [PLANAR]


def test_a_vertex_keeps_its_own_intrinsics_when_another_has_left(tmp_path):
    (path := tmp_path / "a.g2o").write_text(SIMILARITIES)
    graph = ft.read(path)
    ft.write(path, ft.marginalize(graph, graph.variables["pose"][1]))
    assert path.read_text().splitlines()[0].endswith(" 500.0 500.0 320.0 240.0")


@pytest.mark.parametrize("dimensions", [2, 3])
def test_gtsam_reads_every_edge_that_is_written(tmp_path, dimensions):
    graph = ft.simulate_pose_graph(50, dimensions=dimensions).graph
    ft.write(tmp_path / "graph.g2o", graph)
    assert "FIX 0" in (tmp_path / "graph.g2o").read_text()
    factors, _ = pytest.importorskip("gtsam").readG2o(str(tmp_path / "graph.g2o"), dimensions == 3)
    assert factors.size() == graph.factor_count
