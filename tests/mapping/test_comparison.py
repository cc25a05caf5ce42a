"""Reading, aligning and scoring trajectories."""

import numpy as np
import pytest

import factree as ft


@pytest.fixture
def files(tmp_path):
    """A reference at 100 Hz far from the origin, and an estimate at 30 Hz in a frame of its own."""
    rng = np.random.default_rng(0)

    def poses_at(t):
        return ft.SE3.from_parts(
            translation=np.column_stack([5 * np.cos(t), 3 * np.sin(2 * t), t]),
            rotation=ft.SO3.exp(np.column_stack([np.sin(t), 0.1 * t, t])),
        )

    times = np.arange(600) / 100
    far = ft.SE3.exp([4e3, 5e4, 30, 0, 0, 0]) @ poses_at(times)
    ft.write_trajectory(tmp_path / "reference.tum", far, 1.3e9 + times)
    times = np.arange(200) / 30 + 0.0012
    poses = ft.SE3.exp([1, 2, 3, 2, -1, 1]) @ poses_at(times)
    poses = poses @ ft.SE3.exp(rng.normal(size=(200, 6)) * 0.02)
    poses = ft.SE3.from_parts(translation=0.7 * poses.translation, rotation=poses.rotation)
    ft.write_trajectory(tmp_path / "estimate.tum", poses, 1.3e9 + times)
    return tmp_path / "reference.tum", tmp_path / "estimate.tum"


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("align", ["rigid", "similarity", "first", "none"])
def test_the_errors_are_evos(files, align, is_swapped):
    pytest.importorskip("evo")
    from evo.core import metrics, sync
    from evo.tools.file_interface import read_tum_trajectory_file

    files = files[::-1] if is_swapped else files
    ours = ft.compare_trajectories(*map(ft.read_trajectory, files), align=align)
    reference, estimate = sync.associate_trajectories(*map(read_tum_trajectory_file, files))
    if align == "first":
        estimate.align_origin(reference)
    elif align != "none":
        estimate.align(reference, correct_scale=align == "similarity")
    relations = metrics.PoseRelation.translation_part, metrics.PoseRelation.rotation_angle_rad
    for part, relation in zip(("translation", "rotation"), relations, strict=True):
        for errors, metric in [
            (ours.absolute_error(), metrics.APE(relation)),
            (ours.relative_error(), metrics.RPE(relation)),
            (ours.relative_error(7), metrics.RPE(relation, 7)),
            (ours.relative_error(7, all_pairs=True), metrics.RPE(relation, 7, all_pairs=True)),
        ]:
            metric.process_data((reference, estimate))
            np.testing.assert_allclose(getattr(errors, part), metric.error, atol=1e-7)
            rmse = metric.get_statistic(metrics.StatisticsType.rmse)
            assert getattr(errors, f"{part}_rmse") == pytest.approx(rmse)


def test_the_alignment_undoes_a_similarity_in_the_plane():
    poses = ft.SE2.exp(np.random.default_rng(0).normal(size=(20, 3)))
    moved = (ft.SE2.exp([5, 1, 3]) @ poses).to_xytheta() * [1000, 1000, 1]
    result = ft.compare_trajectories(poses, ft.SE2.from_xytheta(moved), align="similarity")
    assert result.alignment.scale == pytest.approx(1e-3)
    assert result.absolute_error().translation_rmse < 1e-12
    assert result.absolute_error().rotation_rmse < 1e-12


def test_both_formats_are_read_by_their_content(tmp_path):
    path = tmp_path / "poses.txt"
    expected = [[[0, -1, 0, 1], [1, 0, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]]]
    path.write_bytes(b"\xef\xbb\xbf# time x y z\r\n\r\n1.5\t1 2 3 0 0 0.7071 0.7071")
    poses, times = ft.read_trajectory(path)
    np.testing.assert_allclose(poses.to_matrix(), expected, atol=1e-12)
    assert times.tolist() == [1.5]
    path.write_text("0 -1.000001e+00 0 1 1 0 0 2 0 0 1 3\n")
    poses, times = ft.read_trajectory(path)
    np.testing.assert_allclose(poses.to_matrix(), expected, atol=1e-12)
    assert times is None


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("3 0 0 0 0 0 0", "it has 7 numbers"),
        ("1 0 0 0 0 0 0 1", "the time goes backward"),
        ("1.4e18 0 0 0 0 0 0 1", "the time is too large"),
        ("3 0 0 0 0 0 0 0", ".*quaternion"),
        ("3 nan 0 0 0 0 0 1", "'nan' is no finite number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, complaint):
    (tmp_path / "a.tum").write_text(f"# a title\n2 0 0 0 0 0 0 1\n{line}\n")
    with pytest.raises(ft.FormatError, match=f"a.tum:3: {complaint}"):
        ft.read_trajectory(tmp_path / "a.tum")


def test_what_cannot_be_compared_is_refused(files):
    reference, estimate = map(ft.read_trajectory, files)
    with pytest.raises(ft.ShapeError, match="600 poses and the estimate 200"):
        ft.compare_trajectories(reference, estimate.poses)
    with pytest.raises(ft.InvalidValueError, match="No times agree"):
        ft.compare_trajectories(reference, ft.Trajectory(estimate.poses, estimate.times + 100))
    with pytest.raises(ft.InvalidValueError, match="delta"):
        ft.compare_trajectories(reference, estimate).relative_error(200)
    line = ft.SE3.exp(np.outer(np.arange(5), [1, 2, 3, 0, 0, 0]))
    with pytest.raises(ft.InvalidValueError, match="one line"):
        ft.compare_trajectories(line, line)
