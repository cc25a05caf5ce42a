"""Many points in a window: they are eliminated first, and no prior joins hundreds of them."""

import pickle

import numpy as np
import pytest

import factree as ft
from examples.visual_inertial import point, x
from tests.support import tracks
from tests.support.driving import close


def most_points_in_a_prior(smoother):
    graph = smoother.graph()
    names = (
        [family.name for family in handle.group.key.families if family] for handle in graph.factors
    )
    return max(own.count("point") for own in names)


def assert_matches_batch(smoother, scene, states):
    newest = x[len(states) - 1]
    solution = tracks.batch_solution(scene, states)
    sigmas = np.sqrt(solution.covariance(newest).diagonal())
    close(solution[newest].local(smoother[newest]) / sigmas, 0, 0.5)
    close(np.sqrt(smoother.covariance(newest).diagonal()) / sigmas, 1, 0.05)


@pytest.mark.parametrize(("is_stereo", "mismatches"), [(True, 0), (False, 0), (True, 0.01)])
def test_tracks_that_outlive_the_lag_lose_nothing(is_stereo, mismatches):
    scene = tracks.simulated(is_stereo=is_stereo, track_count=150, frame_count=20)
    scene = tracks.with_mismatches(scene, mismatches) if mismatches else scene
    smoother = ft.Smoother(lag_steps=4)
    states = list(tracks.track(smoother, scene))
    assert_matches_batch(smoother, scene, states)
    assert 4 < len(smoother.keys(x)) < 16
    assert most_points_in_a_prior(smoother) < 60


def test_tracks_that_never_end_keep_the_window_bounded():
    scene = tracks.simulated(is_stereo=True, track_count=60, frame_count=25, survival=1.0)
    smoother = ft.Smoother(lag_steps=2)
    counts = []
    states = []
    for state in tracks.track(smoother, scene):
        states.append(state)
        counts.append(len(smoother.keys(x)))
    assert max(counts) <= 2 + 60 // 4
    assert_matches_batch(smoother, scene, states)


@pytest.mark.skipif(not tracks.KITTI.exists(), reason="the KITTI tracks are not in FACTREE_DATA")
def test_kitti_ends_at_the_batch_solution():
    scene = tracks.kitti()
    smoother = ft.Smoother(lag_steps=tracks.LAG)
    assert_matches_batch(smoother, scene, list(tracks.track(smoother, scene)))


def test_a_failed_frame_and_a_saved_copy_change_no_bit():
    scene = tracks.simulated(is_stereo=True, track_count=100, frame_count=14)
    straight = ft.Smoother(lag_steps=3)
    states = list(tracks.track(straight, scene))
    troubled = ft.Smoother(lag_steps=3)
    for k, frame in enumerate(scene.frames):
        for is_spoiled in (True, False):
            tracks.enter(troubled, scene, k, states[k - 1])
            troubled.keep(point[frame.labels[~frame.is_new]])
            if is_spoiled:
                troubled.set(point[frame.labels[frame.is_new][0]], [0, 0, -100])
                with pytest.raises(ft.NumericalError):
                    troubled.update()
        troubled.update()
        troubled = pickle.loads(pickle.dumps(troubled))
    for family in (x, point):
        keys = straight.keys(family)
        assert troubled.keys(family) == keys
    assert np.array_equal(troubled[keys], straight[keys])
