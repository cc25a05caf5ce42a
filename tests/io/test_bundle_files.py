"""BAL, Bundler, COLMAP and g2o's camera records, against their own programs where those exist."""

import json
import struct

import numpy as np
import pytest
from click.testing import CliRunner

import factree as ft
from factree.cli.main import app
from tests.support.colmap_cost import colmap_cost
from tests.support.oracles import UNIT, data_file
from tests.support.scenes import CAMERA, POINT, POSE, pinhole_scene

BAL = "2 2 4\n0 0 10 20\n1 0 -5 21\n0 1 7 8\n1 1 -9 9\n" + (
    "0 0 0 0 0 -5 500 0 0\n0 0.1 0 -1 0 -5 500 0.01 0\n0.1 0.2 0\n0.05 0.1 1\n"
)


def cost_of(graph):
    return ft.solve(graph, max_iterations=0).cost


def read_text(tmp_path, text, name="problem.txt"):
    (tmp_path / name).write_bytes(text.encode())
    return ft.read(tmp_path / name)


@pytest.fixture
def pycolmap():
    return pytest.importorskip("pycolmap")


@pytest.mark.parametrize(
    "text",
    [
        BAL.replace("\n", "\r\n"),
        "\ufeff" + BAL.strip(),
        "# made by hand\n\n" + BAL.replace(" ", "\t"),
    ],
)
def test_bal_as_people_save_it(tmp_path, text):
    assert cost_of(read_text(tmp_path, text)) == cost_of(read_text(tmp_path, BAL))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BAL.replace("1 1 -9", "2 1 -9"), r":5: the index of a camera must be from 0 to 1, not 2"),
        (BAL.replace("1 1 -9", "1 -1 -9"), r":5: the index of a point"),
        (BAL.replace("0 1 7", "0.5 1 7"), r":4: the index of a camera"),
        (BAL.replace("2 2 4", "2 2 190000000"), r"promises .* 190,000,000 observations.*cut short"),
        (BAL.replace("2 2 4", "2 2 1e30"), r":1: a count must be"),
        (BAL[:-12], "cut short"),
        (BAL + "7\n", r":10: the header promises"),
        (BAL.replace("-9 9", "nan 9"), r":5: 'nan' is no finite number"),
        (BAL.replace("0.05", "0,05"), "decimal point"),
        ("# Bundle file v0.3\n1 190000000\n" + "0 " * 15, "ends in point 0"),
        ("# Bundle file v0.4\n1 1\n", "only v0.3"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, text, message):
    with pytest.raises(ft.FormatError, match=message):
        read_text(tmp_path, text)


def test_a_variant_of_bal_is_told_from_a_cut_file():
    with pytest.raises(ft.FormatError, match="not plain BAL"):
        ft.read(data_file("bal/tum_fr1desk.txt.gz"))


def test_bal_keeps_every_digit(tmp_path):
    graph = ft.simulate_bundle(4, 30).graph
    assert ft.write(tmp_path / "a.txt.gz", graph) == []
    again = ft.read(tmp_path / "a.txt.gz")
    for name in ("camera", "point"):
        assert np.array_equal(again[again.keys(name)], graph[graph.keys(name)])
    assert cost_of(again) == cost_of(graph)


def test_bundler_is_written_back_as_it_was(tmp_path):
    path = data_file("bal/Balbianello.out")
    graph = ft.read(path)
    assert cost_of(graph) / graph.factor_count < 1  # the file holds a solution
    assert ft.write(tmp_path / "a.out", graph) == []
    before, after = (np.array(p.read_text().split()[4:], float) for p in (path, tmp_path / "a.out"))
    np.testing.assert_allclose(after, before, atol=1e-9)


@pytest.mark.parametrize("format", ["colmap-text", "colmap-binary"])
def test_a_chain_of_conversions_keeps_the_cost(tmp_path, format):
    graph = start = ft.simulate_bundle(5, 40).graph
    for name, chosen in (("a.out", None), ("model", format), ("b.bal", None)):
        notes = ft.write(tmp_path / name, graph, format=chosen)
        graph = ft.read(tmp_path / name)
        assert cost_of(graph) == pytest.approx(cost_of(start), rel=1e-9)
    assert any("image names" in note for note in notes)
    assert any("principal points" in note for note in notes)


@pytest.mark.parametrize(("name", "message"), [("a.bal", "two"), ("a.g2o", "k1, k2 of OPENCV")])
def test_a_camera_that_a_format_cannot_hold_is_refused(tmp_path, name, message):
    with pytest.raises(ft.FormatError, match=message):
        ft.write(tmp_path / name, pinhole_scene()[0])
    assert list(tmp_path.iterdir()) == []


def test_a_pose_graph_is_no_bal_problem(tmp_path):
    with pytest.raises(ft.FormatError, match="BAL has no place for"):
        ft.write(tmp_path / "a.bal", ft.simulate_pose_graph(5).graph)


@pytest.mark.parametrize(
    "camera", [ft.SimplePinholeCamera([500, 320, 240]), ft.PinholeCamera([500, 520, 320, 240])]
)
def test_g2o_gives_its_camera_records_our_cost(tmp_path, camera):
    g2o = pytest.importorskip("g2opy")
    (scene, seen, _) = pinhole_scene()
    graph = ft.Graph()
    lens = ft.Variables("lens", type(camera))
    (poses, _, points) = scene.keys_of(seen)
    for family in (POSE, POINT):
        graph.set(scene.keys(family), scene[scene.keys(family)])
    graph.set(lens[0], camera)
    graph.fix(POSE[2])
    noise = ft.Noise.information([[2, 0.5], [0.5, 1]])
    graph.add(ft.projection(poses, lens[0], points, [300, 200], noise=noise))
    ft.write(tmp_path / "a.g2o", graph)
    again = ft.read(tmp_path / "a.g2o")
    assert cost_of(again) == pytest.approx(cost_of(graph), rel=1e-12)
    assert again.is_fixed(again.keys("pose")).tolist() == [k == 2 for k in range(6)]
    assert ft.write(tmp_path / "b.g2o", again) == []
    optimizer = g2o.SparseOptimizer()
    optimizer.load(str(tmp_path / "b.g2o"))
    for label in range(6 * isinstance(camera, ft.PinholeCamera)):  # it skips their intrinsics
        estimate = optimizer.vertex(label).estimate()
        estimate = g2o.SBACam(estimate.rotation(), estimate.translation())
        estimate.set_cam(*camera.params, 0)
        optimizer.vertex(label).set_estimate(estimate)
    optimizer.initialize_optimization()
    optimizer.compute_active_errors()
    assert optimizer.active_chi2() / 2 == pytest.approx(cost_of(graph), rel=1e-9)


@pytest.mark.parametrize(("x", "dialect"), [(1, None), (-1, None), (1, "g2o"), (-1, "g2opy")])
def test_both_meanings_of_a_view_are_read_and_kept(tmp_path, x, dialect):
    (tmp_path / "a.g2o").write_text(
        f"PARAMS_CAMERAPARAMETERS 0 100 0 0 0.5\nVERTEX_SE3:EXPMAP 0 {x} 0 0 0 0 0 1\n"
        "VERTEX_TRACKXYZ 1 2 0 5\nEDGE_PROJECT_XYZ2UV:EXPMAP 1 0 0 20 1 1 0 1\n"
    )
    graph = ft.read(tmp_path / "a.g2o", dialect=dialect)
    assert graph[POSE[0]].translation.tolist() == [1, 0, 0]
    ft.save(tmp_path / "saved.npz", graph)
    ft.write(tmp_path / "b.g2o", ft.load(tmp_path / "saved.npz"))
    lens, view, *_ = (tmp_path / "b.g2o").read_text().splitlines()
    assert (float(lens.split()[-1]), float(view.split()[2])) == (0.5, x)


def test_a_g2o_edge_needs_its_intrinsics(tmp_path):
    with pytest.raises(ft.FormatError, match=":1: no PARAMS_CAMERAPARAMETERS record has the id 4"):
        read_text(tmp_path, "EDGE_PROJECT_XYZ2UV:EXPMAP 1 0 4 10 20 1 0 1\n")


def rig_model(pycolmap, **camera):
    pycolmap.set_random_seed(0)
    options = pycolmap.SyntheticDatasetOptions(
        num_rigs=2, num_cameras_per_rig=2, num_frames_per_rig=3, num_points3D=40, **camera
    )
    model = pycolmap.synthesize_dataset(options)
    pycolmap.synthesize_noise(
        pycolmap.SyntheticNoiseOptions(point2D_stddev=1, point3D_stddev=0.02), model
    )
    return model


@pytest.mark.parametrize("first", ["text", "binary"])
def test_colmap_rigs_survive_both_encodings_byte_for_byte(tmp_path, pycolmap, first):
    for name in ("text", "binary"):
        (tmp_path / name).mkdir()
        getattr(rig_model(pycolmap), f"write_{name}")(tmp_path / name)
    assert ft.write(tmp_path / "a", ft.read(tmp_path / first), format="colmap-text") == []
    assert ft.write(tmp_path / "b", ft.read(tmp_path / "a"), format="colmap-binary") == []
    files = list((tmp_path / "binary").iterdir())
    assert len(files) == 5
    for file in files:
        assert (tmp_path / "b" / file.name).read_bytes() == file.read_bytes()
    assert colmap_cost(pycolmap.Reconstruction(tmp_path / "a")) == pytest.approx(
        cost_of(ft.read(tmp_path / "a"))
    )


@pytest.mark.parametrize("name", ["rigs", "crane_mast_text", "test_colmap_binary"])
def test_the_command_adjusts_a_model_as_colmap_does(tmp_path, pycolmap, name):
    source = tmp_path if name == "rigs" else data_file(f"colmap/{name}")
    if name == "rigs":
        rig_model(pycolmap).write_binary(source)
    result = CliRunner().invoke(app, ["solve", str(source), "-o", f"{tmp_path}/refined/", "--json"])
    summary = json.loads(result.stdout)
    before, after = map(pycolmap.Reconstruction, (source, tmp_path / "refined"))
    assert summary["points_behind"] == 0
    assert colmap_cost(after) == pytest.approx(summary["cost"], rel=1e-9)
    for label, image in before.images.items():
        assert after.images[label].name == image.name
        assert after.images[label].num_points2D() == image.num_points2D()
    errors = [point.error for point in after.points3D.values()]
    after.update_point_3d_errors()
    np.testing.assert_allclose(
        errors, [point.error for point in after.points3D.values()], atol=1e-8
    )
    pycolmap.bundle_adjustment(before, pycolmap.BundleAdjustmentOptions(print_summary=False))
    assert summary["cost"] <= colmap_cost(before) * (1 + 1e-4)


@pytest.fixture
def model(tmp_path):
    """A text model, and beside it a binary one."""
    graph = pinhole_scene(count=8)[0]
    for name in ("text", "binary"):
        ft.write(tmp_path / name, graph, format=f"colmap-{name}")
    return tmp_path


@pytest.mark.parametrize("length", [0, 63, 64, 128, 1000])
def test_an_image_name_may_have_any_length(model, length):
    path = model / "binary" / "images.bin"
    path.write_bytes(content := path.read_bytes().replace(b"000001.jpg", b"n" * length))
    ft.write(model / "copy", graph := ft.read(model / "binary"))
    assert b"n" * length in [image.name for image in graph.source.model.images]
    assert (model / "copy" / "images.bin").read_bytes() == content


@pytest.mark.parametrize("name", ["cameras.bin", "images.bin", "points3D.bin"])
def test_a_binary_file_cut_anywhere_is_refused(model, name):
    whole = (path := model / "binary" / name).read_bytes()
    for content in (
        *(whole[:end] for end in range(0, len(whole), 13)),
        struct.pack("<Q", 2**60) + whole[8:],
    ):
        path.write_bytes(content)
        with pytest.raises(ft.FormatError, match=f"{name}: .*cut short"):
            ft.read(model / "binary")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("cameras.txt", "OPENCV", "MEI", "cameras.txt:2: the camera model MEI is not supported"),
        ("cameras.txt", " 0.02", "", "cameras.txt:2: one of the 8 numbers .* is missing"),
        ("cameras.txt", "\n0 ", "\n5 ", "an image names camera 0, which is not there"),
        ("points3D.txt", "\n3 ", "\n2 ", "two points have the id 2"),
        ("points3D.txt", "\n3 ", "\n33 ", "the track of point 33 names feature"),
        ("points3D.txt", "\n3 ", " 0 900\n3 ", "feature 900 of image 0"),
        ("points3D.txt", "\n3 ", " 0\n3 ", r"points3D.txt:4: a point needs 8 values"),
    ],
)
def test_bad_text_models_are_refused_by_name(model, name, old, new, message):
    path = model / "text" / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ft.FormatError, match=message):
        ft.read(model / "text")


def test_observations_behind_a_camera_are_kept_and_removed_ones_are_not(tmp_path):
    graph, seen, _ = pinhole_scene(count=8)
    graph.set(POINT[3], [0, 0, -50])
    ft.write(tmp_path / "a", graph)
    read = ft.read(tmp_path / "a")
    behind = len(seen) - read.factor_count
    assert f"{behind} observations of points that are not in front" in " ".join(read.notes)
    read.remove(read.factors[0][:2])
    ft.write(tmp_path / "b", read)
    again = ft.read(tmp_path / "b")
    assert len(again.source.model.tracks) == len(seen) - 2
    assert cost_of(again) == pytest.approx(cost_of(read))
    read.add(ft.projection(POSE[0], CAMERA[0], POINT[0], [1, 2], noise=UNIT))
    with pytest.raises(ft.FormatError, match="no longer those of the model"):
        ft.write(tmp_path / "c", read)


def test_a_point_that_removal_leaves_one_observation_leaves_the_model(model, pycolmap):
    graph = ft.read(model / "binary")
    (seen,) = graph.factors
    track = seen[graph.keys_of(seen)[-1].ids == 3]
    graph.remove(track[1:])
    assert "1 points left with under two" in ft.write(model / "cut", graph)[0]
    written = pycolmap.Reconstruction(model / "cut")
    assert sorted(written.points3D) == [0, 1, 2, 4, 5, 6, 7]
    assert written.compute_num_observations() == len(seen) - len(track)


def test_bundler_keeps_the_colours_and_keys_of_what_was_not_removed(tmp_path):
    graph = ft.read(data_file("bal/Balbianello.out"))
    graph.remove(graph.factors[0][5])
    assert ft.write(tmp_path / "a.out", graph) == []
    source = ft.read(tmp_path / "a.out").source
    assert np.array_equal(source.colours, graph.source.colours)
    assert np.array_equal(source.keys, np.delete(graph.source.keys, 5))


def test_a_saved_graph_still_knows_its_model(model):
    ft.save(model / "saved.npz", ft.read(model / "binary"))
    assert ft.write(model / "again", ft.load(model / "saved.npz")) == []
    for file in (model / "binary").iterdir():
        assert (model / "again" / file.name).read_bytes() == file.read_bytes()


def test_a_model_is_not_mixed_into_another(model):
    with pytest.raises(ft.FormatError, match=r"holds cameras\.bin of another model"):
        ft.write(model / "binary", ft.read(model / "text"))
    with pytest.raises(ft.FormatError, match="Did you mean"):
        ft.read(model)


def test_simulate_convert_and_solve_with_covariances(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (
        "simulate --cameras 6 --points 200 -o start.bal --truth truth.bal",
        "convert start.bal model",
        "solve model -o model --covariances covariances.csv",
    ):
        assert CliRunner().invoke(app, command.split()).exit_code == 0
    costs = [cost_of(ft.read(name)) for name in ("model", "truth.bal", "start.bal")]
    assert costs == sorted(costs)
    assert (tmp_path / "covariances.csv").stat().st_size > 0
    assert CliRunner().invoke(app, ["simulate", "--points", "9", "-o", "a.g2o"]).exit_code == 2


def test_a_models_file_is_not_replaced_by_another_format(tmp_path):
    ft.write(tmp_path, ft.simulate_bundle(4, 20).graph, format="colmap-text")
    before = (path := tmp_path / "points3D.txt").read_bytes()
    with pytest.raises(ft.FormatError, match="Name the model's folder"):
        ft.write(path, ft.read(path))
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("RAD_TAN_THIN_PRISM_FISHEYE", [1280, 1290, 512, 384, *np.linspace(-0.02, 0.01, 12)]),
        ("SIMPLE_DIVISION", [1280, 512, 384, -0.2]),
        ("DIVISION", [1280, 1290, 512, 384, 0.1]),
        ("EUCM", [1280, 1290, 512, 384, 0.6, 1.1]),
        ("EQUIRECTANGULAR", [1024, 768]),
    ],
)
def test_wide_lenses_are_adjusted_as_colmap_does(tmp_path, pycolmap, model, params):
    before = rig_model(
        pycolmap, camera_model_id=getattr(pycolmap.CameraModelId, model), camera_params=params
    )
    before.write_text(tmp_path)
    ft.save(tmp_path / "saved.ft", ft.read(tmp_path))
    solution = ft.solve(graph := ft.load(tmp_path / "saved.ft"), max_iterations=30)
    assert solution.initial_cost == pytest.approx(colmap_cost(before), rel=1e-9)
    ft.write(tmp_path / "after", graph, solution, format="colmap-binary")
    after = pycolmap.Reconstruction(tmp_path / "after")
    assert colmap_cost(after) == pytest.approx(solution.cost, rel=1e-9)
    assert solution.cost < graph.factor_count  # a pixel of noise costs 1/2 on each axis
