"""Dense maps that follow their poses."""

import numpy as np
import pytest
from click.testing import CliRunner

import factree as ft
from factree.cli.main import app
from tests.support.building import Building


def rms(a, b):
    return np.sqrt(((a - b) ** 2).sum(axis=-1).mean())


@pytest.fixture(scope="module")
def building():
    return Building()


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1000, 0), (1, [4e5, 5e6, 300])])
def test_the_map_is_as_good_as_its_poses(building, unit, origin):
    b = building
    turn = ft.SO3.exp([0.3, -2, 1])

    def placed(poses):
        translation = unit * (turn @ poses.translation) + origin
        return ft.SE3.from_parts(translation=translation, rotation=turn @ poses.rotation)

    points, normals = ft.deform(
        unit * (turn @ b.points) + origin,
        placed(b.before),
        placed(b.after),
        seen_from=b.seen_from,
        normals=turn @ b.drifted_normals,
    )
    pose_error = rms(b.after.translation, b.truth.translation)
    assert rms(b.points, b.wall) > 4 * pose_error
    assert rms(turn.inverse() @ (points - origin) / unit, b.wall) < 1.5 * pose_error
    assert rms(turn.inverse() @ normals, b.normals) < rms(b.drifted_normals, b.normals) / 3
    np.testing.assert_allclose(np.linalg.norm(normals, axis=-1), 1)


@pytest.mark.parametrize("knows_poses", [True, False])
def test_a_smooth_mesh_gets_no_seams(knows_poses):
    b = Building(count=24, laps=1.05)
    wall = b.wall[:, :700]
    seen_from = b.seen_from[:, :700]
    corrections = b.after @ b.before.inverse()

    def worst_strain(moved):
        lengths = (np.linalg.norm(np.diff(own, axis=1), axis=-1) for own in (moved, wall))
        return abs(np.divide(*lengths) - 1).max()

    poses = b.before[:20], b.after[:20]  # less than a lap
    moved = ft.deform(wall, *poses, seen_from=seen_from if knows_poses else None)
    rigid = corrections[seen_from] @ wall
    assert worst_strain(moved) < worst_strain(rigid) / 5
    assert rms(moved, rigid) < rms(wall, rigid) / 5


@pytest.mark.parametrize(("count", "laps"), [(200, 1.2), (60, 1.1), (400, 2.5)])
@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-3, [4e3, 5e3, 3])])
def test_the_order_of_the_points_tells_passes_apart(count, laps, unit, origin):
    b = Building(count, laps)
    before, after = (
        ft.SE3.from_parts(translation=unit * own.translation + origin, rotation=own.rotation)
        for own in (b.before, b.after)
    )
    moved = ft.deform(unit * b.points.swapaxes(0, 1) + origin, before, after)
    error = rms((moved.swapaxes(0, 1) - origin) / unit, b.wall)
    assert error < 1.5 * rms(b.after.translation, b.truth.translation)


def test_passes_that_cannot_be_told_apart_are_refused(building, caplog):
    b = building
    in_order = b.points.swapaxes(0, 1).reshape(-1, 3)
    shuffled = np.random.default_rng(0).permutation(in_order)
    by_x = in_order[in_order[:, 0].argsort()]
    for points in (b.points, shuffled, in_order[::-1], by_x):
        with pytest.raises(ft.InvalidValueError, match=r"Poses \d+ and 1\d\d may both have seen"):
            ft.deform(points, b.before, b.after)
    ft.deform(b.points, b.before, b.after, seen_from=b.seen_from)
    assert not caplog.text
    ft.deform(shuffled, b.before, b.after, seen_from="nearest")
    assert "seen_from lets them move apart" in caplog.text


def test_a_camera_that_pivots_is_not_told_by_its_place():
    angles = np.linspace(0, 2 * np.pi, 100)
    ring = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    before, after = (
        ft.SE3.from_parts(translation=-0.05 * ring, rotation=ft.SO3.exp(np.outer(own, [0, 0, 1])))
        for own in (1.03 * angles, angles)
    )
    with pytest.raises(ft.InvalidValueError, match="seen_from"):
        ft.deform(before @ np.array([3.0, 0, 0]), before, after)


@pytest.mark.parametrize("count", [1, 2, 200])
def test_a_rigid_motion_is_exact(building, count):
    motion = ft.SE3.exp([4e5, 5e6, 3, 1, -2, 2])
    before = building.before[:count]
    for points in (building.points, building.points[0, 0], np.empty((0, 3))):
        moved = ft.deform(points, before.to_matrix(), list(motion @ before))
        np.testing.assert_allclose(moved, motion @ points, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("change", "error", "complaint"),
    [
        ({"points": [[0, 0, 0], [0, np.nan, 0]]}, ft.InvalidValueError, "point at index 1"),
        ({"points": [[0, 0, 0], [1e30, 0, 0]], "spacing": 1}, ft.LimitError, "stray points"),
        ({"points": [[0, 0]]}, ft.ShapeError, "shape"),
        ({"after": ft.SE3.identity(3)}, ft.ShapeError, "2 poses before, but 3 after"),
        ({"after": ft.Sim3.identity(2)}, ft.VariableTypeError, "not Sim3"),
        ({"before": np.zeros((2, 7))}, ft.ShapeError, "`before`"),
        ({"seen_from": [0, -1]}, ft.InvalidValueError, "index 1 must be the index of a pose"),
        ({"seen_from": [0, 0.5]}, ft.VariableTypeError, "integers"),
        ({"normals": np.ones((3, 3))}, ft.ShapeError, "normals"),
        ({"spacing": 0}, ft.InvalidValueError, "positive"),
    ],
)
def test_bad_input_is_refused(change, error, complaint):
    poses = ft.SE3.identity(2)
    with pytest.raises(error, match=complaint):
        ft.deform(**{"points": np.eye(3)[:2], "before": poses, "after": poses} | change)


def write_ply(path, points, normals, seen_from, faces, **options):
    plyfile = pytest.importorskip("plyfile")
    columns = [*np.float32(points).T, *np.float32(normals).T, np.float32(seen_from)]
    columns.append(np.arange(len(points)).astype("u1"))
    vertices = np.rec.fromarrays(columns, names="x,y,z,nx,ny,nz,frame,red")
    table = np.empty(len(faces), [("vertex_indices", "O")])
    table["vertex_indices"] = np.fromiter(map(np.int32, faces), object)
    describe = plyfile.PlyElement.describe
    elements = [describe(vertices, "vertex"), describe(table, "face")]
    plyfile.PlyData(elements, comments=["a wall"], **options).write(path)


def run(*arguments):
    CliRunner().invoke(app, ["deform", *map(str, arguments)], catch_exceptions=False)
    ply = pytest.importorskip("plyfile").PlyData.read(arguments[-1], mmap=False)
    vectors = (np.column_stack([ply["vertex"][n + axis] for axis in "xyz"]) for n in ("", "n"))
    return ply, *vectors


@pytest.mark.parametrize("options", [{}, {"text": True}, {"byte_order": ">"}])
@pytest.mark.parametrize("faces", [[[0, 1, 2]] * 3, [[0, 1, 2], [2, 3, 4, 5]]])
def test_the_command_bends_a_mesh_and_keeps_the_rest(building, tmp_path, options, faces):
    b = building
    points = b.points[0].astype(np.float32)
    after = ft.SE3.exp([4e5, 5e6, 0, 0, 0, 0]) @ b.after
    write_ply(tmp_path / "a.ply", points, b.normals[0], b.seen_from[0], faces, **options)
    ft.write_trajectory(tmp_path / "before.txt", b.before, format="kitti")
    ft.write_trajectory(tmp_path / "after.tum", after)
    poses = "--before", tmp_path / "before.txt", "--after", tmp_path / "after.tum"
    ply, *found = run(tmp_path / "a.ply", *poses, "--seen-from", "frame", "-o", tmp_path / "a.ply")
    expected = ft.deform(points, b.before, after, seen_from=b.seen_from[0], normals=b.normals[0])
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)
    assert ply["vertex"]["red"].tolist() == [i % 256 for i in range(len(points))]
    assert [face.tolist() for face in ply["face"]["vertex_indices"]] == faces
    assert ply.comments == ["a wall"]


@pytest.mark.parametrize("options", [{}, {"text": True}])
def test_an_untidy_header_keeps_its_comments(tmp_path, options):
    file = tmp_path / "a.ply"
    write_ply(file, np.eye(3), np.eye(3), np.zeros(3), [[0, 1, 2]], **options)
    comment = "comment TextureFile façade 100%25.png".encode()
    untidy = file.read_bytes().replace(b"ply\n", b"ply \r\n", 1)
    file.write_bytes(b"\xef\xbb\xbf" + untidy.replace(b"comment a wall", comment))
    ft.write_trajectory(tmp_path / "a.tum", ft.SE3.exp([[1, 0, 0, 0, 0, 0]]))
    arguments = "deform", file, "--after", tmp_path / "a.tum", "-o", file
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert comment + b"\n" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(comment, b"comment"))
    assert pytest.importorskip("plyfile").PlyData.read(file)["vertex"]["x"].tolist() == [2, 1, 1]


def test_the_command_merges_keyframes(tmp_path):
    poses = ft.SE3.exp([[0, 0, 0, 0, 0, 0], [4e5, 2, 3, 0.1, 0.2, 0.3]])
    graph = ft.Graph()
    graph.set(ft.Variables("x", ft.SE3)[[7, 3]], poses[::-1])
    ft.write(tmp_path / "poses.json", graph)
    files = [tmp_path / "0.ply", tmp_path / "1.ply"]
    for file in files:
        write_ply(file, np.eye(3), np.eye(3), np.zeros(3), [[0, 1, 2]])
    rest = "--after", tmp_path / "poses.json", "-o", tmp_path / "map.ply"
    ply, points, normals = run(*files, *rest)
    np.testing.assert_allclose(points, np.vstack([pose @ np.eye(3) for pose in poses]), rtol=1e-12)
    np.testing.assert_allclose(normals[3:], poses[1].rotation.to_matrix().T, atol=1e-6)
    assert np.stack(ply["face"]["vertex_indices"]).tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ft.FormatError, match="each of the 2 poses, not 1"):
        run(files[0], *rest)
    whole = files[1].read_bytes()
    for damaged in (whole[:-20], whole.replace(b"vertex 3", b"vertex 3000000000000"), b"\xff\xd8"):
        files[1].write_bytes(damaged)
        with pytest.raises(ft.FormatError, match=r"1\.ply: it is"):
            run(*files, *rest)
