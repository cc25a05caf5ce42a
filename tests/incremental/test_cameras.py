"""Many points in a window: they are eliminated first, and no prior joins hundreds of them."""

import pickle

import numpy as np
import pytest

import factree as ft
from examples.visual_inertial import point, x
from tests.support import tracks
from tests.support.driving import close

RIG = ft.Variables("rig", ft.SE3)[0]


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


def creep(smoother, graph, seed, *, has_rig):
    """A slow camera, whose scale comes from poor odometry or a rig's vague mounting."""
    rng = np.random.default_rng(seed)
    camera = ft.PinholeCamera([450.0, 450.0, 376.0, 240.0])
    places = np.c_[rng.uniform(-0.6, 0.6, (30, 2)), np.ones(30)] * rng.uniform(3, 12, (30, 1))
    step = ft.SE3.exp([0.03, 0, 0.01, 0.005, 0.01, 0])
    mounting = ft.SE3.exp([0.3, 0, 0, 0, 0, 0])
    sigmas = np.repeat([0.02, 0.005], 3)
    noise = ft.Noise.sigma(0.5)
    truth = ft.SE3.identity()
    for k in range(20):
        pixels = rng.normal(camera.project(truth.inverse() @ places), 0.5)
        factors = [ft.projection(x[k], camera, point[0:30], pixels, noise=noise)]
        if has_rig:
            pixels = rng.normal(camera.project((truth @ mounting).inverse() @ places), 0.5)
            factors.append(ft.rig_projection(x[k], RIG, camera, point[0:30], pixels, noise=noise))
        elif k:
            measured = step.retract(rng.normal(0, sigmas))
            factors.append(ft.between(x[k - 1], x[k], measured, noise=ft.Noise.sigma(sigmas)))
        if k == 0:
            smoother.set(point[0:30], places)
            graph.set(point[0:30], places)
            factors.append(ft.prior(x[0], truth, noise=ft.Noise.sigma(1e-3)))
            if has_rig:
                smoother.set(RIG, mounting, permanent=True)
                factors.append(ft.prior(RIG, mounting, noise=ft.Noise.sigma(0.02)))
        smoother.set(x[k], smoother[x[k - 1]] @ step if k else truth)
        smoother.keep(point[0:30])
        graph.set(x[k], truth)
        for each in factors:
            smoother.add(each)
            graph.add(each)
        smoother.update()
        truth = truth @ step


@pytest.mark.parametrize("has_rig", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_priors_invent_no_scale(seed, has_rig):
    smoother = ft.Smoother(lag_steps=5)
    graph = ft.Graph()
    creep(smoother, graph, seed, has_rig=has_rig)
    solution = ft.solve(graph)
    sigmas = np.sqrt(solution.covariance(x[19]).diagonal())
    close(solution[x[19]].local(smoother[x[19]]) / sigmas, 0, 1)
    assert (np.sqrt(smoother.covariance(x[19]).diagonal()) / sigmas).min() > 0.85
