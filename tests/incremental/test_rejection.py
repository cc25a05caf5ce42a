"""A smoother that rejects false measurements, against solves of the true ones alone."""

import gc
import inspect
import itertools
import json
import pickle
import sys
import weakref

import numpy as np
import pytest

import factree as ft
from factree.incremental.replay import Replay, moments
from tests.differential.live_outliers import KINDS, draw
from tests.support.false_closures import Spoiler, map_error
from tests.support.oracles import data_file

x = ft.Variables("x", ft.SE2)
STEP = ft.SE2.from_xytheta([1.0, 0.0, 0.0])
SIGMAS = np.array([0.05, 0.05, 0.01])
NOISE = ft.Noise.sigma(SIGMAS)
FIX = ft.Noise.sigma(0.5)


def started(**options):
    smoother = ft.Smoother(robust=True, **options)
    smoother.set(x[0], ft.SE2.identity())
    smoother.fix(x[0])
    smoother.update()
    return smoother


def step(smoother, k, motion=STEP):
    smoother.set(x[k], smoother[x[k - 1]] @ motion)
    return smoother.add(ft.between(x[k - 1], x[k], motion, noise=NOISE))


def closure(a, b, aside=0.0, **options):
    return ft.between(x[a], x[b], ft.SE2.from_xytheta([b - a, aside, 0]), noise=NOISE, **options)


def straight(length, **options):
    smoother = started(**options)
    for k in range(1, length):
        step(smoother, k)
        smoother.update()
    return smoother


@pytest.mark.parametrize("kind", KINDS)
def test_random_runs(kind):
    assert draw(kind, 0).is_right


@pytest.mark.parametrize(("kind", "misstated"), [("fixes", 5), ("planar closures", 0.03)])
def test_misstated_noise(kind, misstated):
    assert draw(kind, 0, misstated).is_right


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_random_runs(kind):
    draws = itertools.product(range(1, 7), [1, 0.03, 5])
    assert [each for each in draws if not draw(kind, *each).is_right] == []


def test_a_false_closure_is_kept_out_and_causes_no_fill():
    smoother = straight(200)
    step(smoother, 200)
    motions = ft.SE2.from_xytheta([[0, 0, 2], [3, 0, 0]])
    both = smoother.add(ft.between(x[[3, 197]], x[200], motions, noise=NOISE))
    assert smoother.update().reeliminated_count < 10
    assert smoother.is_rejected(both).tolist() == [True, False]
    (rejected,) = smoother.rejected
    assert rejected.serials.tolist() == [both.serials[0]]
    assert smoother.factor_count == smoother.graph().factor_count == 201
    assert smoother.cost < 1e-12
    expected = ft.between.function(smoother[x[[3, 197]]], smoother[x[200]], motions)
    np.testing.assert_allclose(smoother.residuals(both), expected, atol=1e-9)
    costs = np.square(expected / SIGMAS).sum(axis=1) / 2
    np.testing.assert_allclose(smoother.costs(both), costs, atol=1e-9)


def test_a_false_closure_that_got_in_is_thrown_out():
    smoother = straight(61)
    false = smoother.add(closure(0, 60, aside=5.0))
    smoother.update()
    assert not smoother.is_rejected(false)
    true = []
    for k in range(61, 66):
        step(smoother, k)
        true.append(smoother.add(closure(k - 60, k)))
        smoother.update()
    assert smoother.is_rejected(false)
    assert not any(map(smoother.is_rejected, true))
    np.testing.assert_allclose(smoother[x[65]].translation, [65, 0], atol=1e-3)


def test_a_guess_from_a_false_fix_does_not_vouch_for_it():
    smoother = straight(10)
    step(smoother, 10)
    smoother.set(x[10], ft.SE2.from_xytheta([10, 30, 0]))
    false = smoother.add(ft.position(x[10], [10, 30], noise=FIX))
    smoother.update()
    assert smoother.is_rejected(false)
    np.testing.assert_allclose(smoother[x[10]].translation, [10, 0], atol=1e-3)


@pytest.mark.parametrize("lag", [None, 1, 20])
def test_a_burst_of_false_fixes_is_kept_out(lag):
    smoother = started(lag_steps=lag)
    rng = np.random.default_rng(0)
    for k in range(1, 90):
        step(smoother, k)
        is_false = 50 <= k < 65
        fix = smoother.add(ft.position(x[k], rng.normal([k, 25 * is_false], 0.5), noise=FIX))
        smoother.update()
        assert smoother.is_rejected(fix) == is_false
        assert abs(smoother[x[k]].translation - [k, 0]).max() < 2


@pytest.mark.parametrize(("lag", "every"), [(1, 1), (1, 4), (10, 4)])
@pytest.mark.parametrize("false_count", [1, 3])
def test_false_first_fixes_are_taken_back_under_a_lag(lag, every, false_count):
    smoother = ft.Smoother(robust=True, lag_steps=lag)
    smoother.set(x[0], ft.SE2.identity())
    smoother.add(ft.prior(x[0], ft.SE2.identity(), noise=ft.Noise.sigma([1e3, 1e3, 0.3])))
    rng = np.random.default_rng(0)
    for k in range(25 * every):
        if k:
            step(smoother, k, STEP.retract(rng.normal(0, SIGMAS)))
        if k % every == 0:
            measured = rng.normal([k, 40 * (k < false_count * every)], 0.5)
            smoother.add(ft.position(x[k], measured, noise=FIX))
        smoother.update()
        if k == 2 * every:
            smoother = pickle.loads(pickle.dumps(smoother))
        assert abs(smoother[x[k]].translation - [k, 0]).max() < 2 or k < 12 * every
    assert smoother.variable_count == lag


def test_a_filter_takes_back_its_first_prior_of_many():
    place = ft.Variables("place", ft.Vec2)
    smoother = ft.Smoother(robust=True, lag_steps=1)
    for k in range(20):
        measured = [k, 40 * (k == 0)]
        smoother.set(place[k], measured)
        smoother.add(ft.prior(place[k], measured, noise=FIX))
        if k:
            smoother.add(ft.between(place[k - 1], place[k], [1, 0], noise=ft.Noise.sigma(0.05)))
        smoother.update()
    assert smoother.variable_count == 1
    np.testing.assert_allclose(smoother[place[19]], [19, 0], atol=1e-6)


@pytest.mark.parametrize(("lag", "stated"), [(1, 0.5), (10, 0.5), (10, 0.2)])
def test_a_false_fix_that_ends_an_outage_is_taken_back_under_a_lag(lag, stated):
    smoother = started(lag_steps=lag)
    rng = np.random.default_rng(0)
    for k in range(1, 300):
        step(smoother, k)
        if k < 50 or (k >= 200 and k % 5 == 0):
            measured = rng.normal([k, 25 * (k == 200)], 0.5)
            smoother.add(ft.position(x[k], measured, noise=ft.Noise.sigma(stated)))
        smoother.update()
        assert abs(smoother[x[k]].translation[1]) < 2 or 50 <= k < 220
    assert smoother.variable_count == lag


def test_vague_predictions_do_not_pass_for_understated_noise():
    place = ft.Variables("place", ft.Vec2)
    smoother = ft.Smoother(robust=True, lag_steps=5)
    rng = np.random.default_rng(0)
    smoother.set(place[0], [0, 0])
    smoother.fix(place[0])
    fixes = []
    for k in range(1, 300):
        motion = rng.normal([1, 0], 0.7)
        smoother.set(place[k], smoother[place[k - 1]] + motion)
        smoother.add(ft.between(place[k - 1], place[k], motion, noise=ft.Noise.sigma(0.7)))
        is_false = k > 100 and k % 20 == 0
        # The innovation's sigma is 0.96, so this is seven of them.
        measured = smoother[place[k]] + [0, 6.7] if is_false else rng.normal([k, 0], 0.5)
        fixes.append((smoother.add(ft.prior(place[k], measured, noise=FIX)), is_false))
        smoother.update()
        for fix, was_false in fixes[-4:-3]:  # shortly before it leaves
            assert smoother.is_rejected(fix) == was_false


def test_a_lag_waits_for_no_anchor_and_not_for_ever_for_a_silent_sensor():
    smoother = ft.Smoother(robust=True, lag_steps=3)
    smoother.set(x[0], ft.SE2.identity())
    smoother.add(ft.prior(x[0], ft.SE2.identity(), noise=NOISE))
    smoother.update()
    for k in range(1, 700):
        step(smoother, k)
        if k == 20:
            smoother.add(ft.position(x[k], [k, 0], noise=FIX))
        smoother.update()
        assert smoother.variable_count <= 3 or 20 <= k < 630


@pytest.mark.parametrize("lag", [1, 20])
def test_scattered_fixes_stay_out_while_the_prediction_grows_vague(lag):
    smoother = started(lag_steps=lag)
    rng = np.random.default_rng(0)
    for k in range(1, 180):
        step(smoother, k, STEP.retract(rng.normal(0, SIGMAS)))
        is_false = 50 <= k < 150
        turn = rng.uniform(0, 2 * np.pi)
        error = is_false * rng.uniform(8, 30) * np.array([np.cos(turn), np.sin(turn)])
        fix = smoother.add(ft.position(x[k], rng.normal([k, 0], 0.5) + error, noise=FIX))
        smoother.update()
        assert smoother.is_rejected(fix) == is_false or 150 <= k < 160
    np.testing.assert_allclose(smoother[x[179]].translation, [179, 0], atol=1)


@pytest.mark.parametrize("lag", [1, 20])
def test_a_stuck_receiver_is_not_followed(lag):
    smoother = started(lag_steps=lag)
    rng = np.random.default_rng(0)
    truth = ft.SE2.identity()
    turn = ft.SE2.from_xytheta([1, 0, 0.04])
    for k in range(1, 200):
        truth = truth @ turn
        step(smoother, k, turn.retract(rng.normal(0, SIGMAS)))
        if not 50 < k < 170:
            measured = rng.normal(truth.translation, 0.5)
        fix = smoother.add(ft.position(x[k], measured, noise=FIX))
        smoother.update()
        assert abs(smoother[x[k]].translation - truth.translation).max() < 8
    assert not smoother.is_rejected(fix)


def test_equal_readings_of_what_stands_still_outvote_a_false_one():
    place = ft.Variables("place", ft.Vec2)
    smoother = ft.Smoother(robust=True)
    smoother.set(place[0], [40, 0])
    for k in range(8):
        smoother.add(ft.prior(place[0], [40 * (k == 0), 0], noise=FIX))
        smoother.update()
    np.testing.assert_allclose(smoother[place[0]], [0, 0], atol=1e-6)


@pytest.mark.parametrize("lag", [None, 5])
def test_false_first_sightings_are_outvoted(lag):
    tree = ft.Variables("tree", ft.Vec2)
    smoother = started(lag_steps=lag)
    noise = ft.Noise.sigma([0.01, 0.1])
    seen = {}
    for k in range(1, 150):
        step(smoother, k)
        smoother.set(tree[k])
        for j in range(max(k - 3, 1), k + 1):
            ahead, aside = j + 4 - k, -5 if j == k and k % 3 == 0 else 5
            reading = np.arctan2(aside, ahead), np.hypot(ahead, aside)
            smoother.keep(tree[j])
            seen[k, j] = smoother.add(ft.bearing_range(x[k], tree[j], *reading, noise=noise))
        smoother.update()
        if k % 40 == 1:  # between a false sighting and those that outvote it
            smoother = pickle.loads(pickle.dumps(smoother))
        if (j := k - 3) > 0:
            verdicts = [smoother.is_rejected(seen[own, j]) for own in range(j, k + 1)]
            assert verdicts == [j % 3 == 0, False, False, False]
            np.testing.assert_allclose(smoother[tree[j]], [j + 4, 5], atol=0.01)


def test_understated_noise_is_found_among_false_closures():
    smoother = straight(40)
    rng = np.random.default_rng(0)
    true = []
    for k in range(40, 400):
        step(smoother, k)
        smoother.add(closure(k - 6, k, aside=rng.uniform(20, 90)))
        if k > 150:
            motion = ft.SE2.from_xytheta([2, 0, 0]).retract(rng.normal(0, 4 * SIGMAS))
            true += [smoother.add(ft.between(x[k - 2], x[k], motion, noise=NOISE))]
            true += [smoother.add(ft.between(x[k - 3], x[k], motion @ STEP, noise=NOISE))]
        smoother.update()
    assert sum(map(smoother.is_rejected, true)) < 0.02 * len(true)
    assert smoother.factor_count <= 399 + len(true)


@pytest.mark.parametrize("lag", [1, 10])
def test_a_slip_that_has_left_the_window_does_not_lock_the_fixes_out(lag):
    smoother = started(lag_steps=lag)
    rng = np.random.default_rng(0)
    for k in range(1, 200):
        step(smoother, k, ft.SE2.from_xytheta([16 if k == 40 else 1, 0, 0]))
        fix = smoother.add(ft.position(x[k], rng.normal([k, 0], 0.5), noise=FIX))
        smoother.update()
    assert not smoother.is_rejected(fix)
    np.testing.assert_allclose(smoother[x[199]].translation, [199, 0], atol=1)


def test_a_closure_on_the_pose_that_leaves_is_judged_first():
    smoother = straight(20, lag_steps=5)
    oracle = smoother.graph()
    step(smoother, 20)
    oracle.add(ft.between(x[19], x[20], STEP, noise=NOISE))
    for factor in (true := closure(15, 20, aside=0.4)), closure(15, 20, aside=9.0):
        smoother.add(factor)
    oracle.add(true)
    assert smoother.update().marginalized == [x[[15]]]
    assert smoother.keys(x) == x[16:21]
    assert smoother.rejected == []
    np.testing.assert_allclose(smoother[x[20]].params, ft.solve(oracle)[x[20]].params, atol=0.01)


def test_rejected_factors_are_removed_and_replaced():
    smoother = straight(10)
    first, second, kept = (smoother.add(closure(5, 9, aside)) for aside in (9.0, -7.0, 0.0))
    smoother.update()
    smoother.remove(first)
    smoother.replace(second, closure(5, 9, 0.01))
    smoother.replace(kept, closure(5, 9, 20.0))
    smoother.update()
    assert (smoother.is_rejected(second), smoother.is_rejected(kept)) == (False, True)
    assert sum(map(len, smoother.rejected)) == 1
    for call in (smoother.is_rejected, smoother.remove, smoother.costs):
        with pytest.raises(ft.HandleError):
            call(first)


def test_a_whole_graph_gets_the_verdicts_of_a_batch_solve():
    graph = ft.simulate_pose_graph(300, seed=1).graph
    pose = graph.variables["pose"]
    a = np.arange(0, 140, 4)
    graph.add(ft.between(pose[a], pose[299 - a], ft.SE2.identity(), noise=NOISE))
    solution = ft.solve(graph, robust=True)
    smoother = ft.Smoother(robust=True)
    handles = smoother.add(graph)
    smoother.update()
    for live, handle in zip(handles, graph.factors, strict=True):
        assert np.array_equal(smoother.is_rejected(live), solution.is_rejected(handle))
    assert smoother.cost == pytest.approx(solution.cost, rel=1e-3)


def test_mismatches_are_kept_out_with_no_odometry():
    camera = ft.StereoCamera([500, 500, 320, 240, 0.5])
    pose = ft.Variables("pose", ft.SE3)
    point = ft.Variables("point", ft.Vec3)
    rng = np.random.default_rng(0)
    points = rng.uniform([-6, -4, 12], [6, 4, 20], (40, 3))
    smoother = ft.Smoother(robust=True, lag_steps=5)
    for k in range(12):
        truth = ft.SE3.exp([0.2 * k, 0, 0.1 * k, 0, 0.01 * k, 0])
        pixels = camera.project(truth.inverse() @ points) + rng.normal(0, 0.5, (40, 3))
        is_false = (rng.random(40) < 0.1) & (k > 1)
        pixels[is_false] += rng.choice([-1, 1], (is_false.sum(), 1)) * 60
        smoother.set(pose[k], smoother[pose[k - 1]] if k else truth)
        if k:
            smoother.keep(point[0:40])
        else:
            smoother.fix(pose[0])
            smoother.set(point[0:40])
        seen = ft.stereo_projection(pose[k], camera, point[0:40], pixels, noise=FIX)
        handle = smoother.add(seen)
        smoother.update()
        assert np.array_equal(smoother.is_rejected(handle), is_false)
        assert abs(truth.local(smoother[pose[k]])).max() < 0.1


def test_odometry_is_known_by_ids_that_do_not_count_in_ones():
    smoother = started()
    for k in range(1, 12):
        smoother.set(x[100 * k], ft.SE2.identity())
        smoother.add(ft.between(x[100 * k - 100], x[100 * k], STEP, noise=NOISE))
        fix = smoother.add(ft.position(x[100 * k], [k, 40 * (k % 4 == 3)], noise=FIX))
        smoother.update()
        assert smoother.is_rejected(fix) == (k % 4 == 3)


def test_a_loss_hides_no_false_factor():
    smoother = straight(10)
    false = smoother.add(closure(5, 9, aside=9.0, loss=ft.Cauchy(0.1)))
    smoother.update()
    assert smoother.is_rejected(false)


@ft.factor
def ground(pose: ft.SE2, level: ft.Scalar, heights: ft.Grid):
    return heights(pose.translation) - level


def test_grids_are_freed_when_their_factors_leave():
    smoother = started(lag_steps=3)
    grids = weakref.WeakSet()
    for k in range(1, 90):
        step(smoother, k)
        grids.add(grid := ft.Grid(np.add.outer(np.arange(99.0), np.zeros(4)), order=1))
        handle = smoother.add(ground(x[k], k + 20.0 * (k % 5 == 0), grid, noise=FIX))
        smoother.update()
        assert smoother.is_rejected(handle) == (k % 5 == 0)
    gc.collect()
    assert len(grids) < 20


def test_a_review_judges_mixtures():
    smoother = straight(10)
    false = smoother.add(ft.max_mixture(closure(5, 9, aside=9.0), null_weight=0.01))
    smoother.update()
    smoother.update()
    restored = pickle.loads(pickle.dumps(smoother))
    assert (restored.is_rejected(false), restored.winners(false)) == (True, 1)


@pytest.mark.parametrize("lag", [None, 30])
def test_a_saved_smoother_goes_on_bit_for_bit(tmp_path, lag):
    def advance(smoother, steps):
        for k in steps:
            rng = np.random.default_rng(k)
            step(smoother, k, STEP.retract(rng.normal(0, SIGMAS)))
            smoother.add(ft.position(x[k], rng.normal([k, 30 * (k % 7 == 6)], 0.5), noise=FIX))
            smoother.add(closure(max(k - 3, 0), k, aside=rng.normal(0, 5) * (k % 5 == 0)))
            smoother.update()

    smoother = started(lag_steps=lag)
    advance(smoother, range(1, 45))
    ft.save(tmp_path / "run.ft", smoother)
    copies = ft.load(tmp_path / "run.ft"), pickle.loads(pickle.dumps(smoother))
    for each in (smoother, *copies):
        advance(each, range(45, 60))
        each.update()
    assert len(smoother.rejected) == 2
    for each in copies:
        assert np.array_equal(each[x[40:60]].params, smoother[x[40:60]].params)
        for handle in smoother.rejected:
            assert each.is_rejected(handle).all()
            assert np.array_equal(each.costs(handle), smoother.costs(handle))


@pytest.mark.parametrize("lag", [1, 15, None])
def test_loading_and_failed_updates_change_no_later_bit(lag):
    tree = ft.Variables("tree", ft.Vec2)
    rng = np.random.default_rng(0)

    def gross():
        return (rng.random() < 0.3) * rng.normal(0, 20, 2)

    def stage(smoother):
        step(smoother, k, motion)
        smoother.set(tree[max(k - 3, 1) : k + 1])
        smoother.keep(tree[max(k - 3, 1) : k + 1])
        for factor in factors:
            smoother.add(factor)

    calm, troubled = started(lag_steps=lag), started(lag_steps=lag)
    for k in range(1, 30):
        motion = STEP.retract(rng.normal(0, SIGMAS))
        factors = [ft.position(x[k], rng.normal([k, 0], 0.5) + gross(), noise=FIX)] * (k > 2)
        for j in range(max(k - 3, 1), k + 1):
            seen = rng.normal([j + 4 - k, 5], 0.05) + gross()
            reading = np.arctan2(seen[1], seen[0]), np.hypot(*seen)
            noise = ft.Noise.sigma([0.01, 0.05])
            factors.append(ft.bearing_range(x[k], tree[j], *reading, noise=noise))
        stage(troubled)
        troubled.add(closure(k, k + 7))
        with pytest.raises(ft.UnknownVariableError):
            troubled.update()
        for each in (calm, troubled):
            stage(each)
            each.update()
        troubled = pickle.loads(pickle.dumps(troubled))
        assert np.array_equal(troubled[troubled.keys(x)].params, calm[calm.keys(x)].params)


def test_a_failed_update_changes_no_verdict():
    smoother = straight(10)
    false = smoother.add(closure(5, 9, aside=9.0))
    smoother.update()
    for spoil, error in [
        (lambda: smoother.add(closure(5, 99)), ft.UnknownVariableError),
        (lambda: smoother.marginalize(x[[4, 99]]), ft.UnknownVariableError),
        (lambda: smoother.free(x[0]), ft.UnderconstrainedError),
    ]:
        smoother.remove(false)
        step(smoother, 10)
        dropped = smoother.add(closure(4, 10, aside=9.0))
        spoil()
        with pytest.raises(error):
            smoother.update()
        assert (smoother.variable_count, smoother.factor_count) == (10, 9)
        assert smoother.is_rejected(false)
        with pytest.raises(ft.HandleError):
            smoother.is_rejected(dropped)


def test_ctrl_c_leaves_all_of_the_changes_or_none():
    def stage(smoother):
        step(smoother, 8)
        return smoother.add(closure(3, 8, aside=0.4)), smoother.add(closure(5, 8, aside=9.0))

    def interrupt(frame, event, _):
        is_ours = event == "call" and "incremental" in frame.f_code.co_filename
        # Python swallows what is raised in a generator that it is closing.
        is_ours &= not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and next(calls) == chosen:
            raise KeyboardInterrupt

    saved = pickle.dumps(straight(8, lag_steps=5))
    outcomes = set()
    for chosen in itertools.count(0, 37):
        smoother = pickle.loads(saved)
        _, false = stage(smoother)
        calls = itertools.count()
        try:
            sys.setprofile(interrupt)
            smoother.update()
        except KeyboardInterrupt as error:
            smoother.discard()
            outcomes.add(has_taken_effect := hasattr(error, "__notes__"))
        else:
            break
        finally:
            sys.setprofile(None)
        assert smoother.keys(x) == (x[4:9] if has_taken_effect else x[3:8]), chosen
        if has_taken_effect:
            assert smoother.is_rejected(false)
    assert outcomes == {False, True}


def test_a_plain_smoother_rejects_nothing_and_methods_are_refused():
    smoother = ft.Smoother()
    smoother.set(x[0], ft.SE2.identity())
    handle = smoother.add(ft.prior(x[0], ft.SE2.from_xytheta([[0, 0, 0], [9, 9, 0]]), noise=NOISE))
    smoother.update()
    assert (smoother.rejected, smoother.is_rejected(handle).tolist()) == ([], [False, False])
    with pytest.raises(ft.InvalidValueError, match="True or False"):
        ft.Smoother(robust="gnc-tls")


def test_a_loose_anchor_does_not_blur_a_distance():
    found = []
    for anchor in (1e-3, 1e4):
        smoother = ft.Smoother()
        smoother.set(x[0], ft.SE2.identity())
        smoother.add(ft.prior(x[0], ft.SE2.identity(), noise=ft.Noise.sigma([anchor, anchor, 0.1])))
        for k in range(1, 5):
            step(smoother, k)
            smoother.set(x[k], smoother[x[k]].retract([0, 0, 1e-3]))
            smoother.update()
        found.append(smoother.mahalanobis(closure(1, 4, aside=2.0)))
    assert found[1] == pytest.approx(found[0], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["random", "consistent"])
def test_intel_with_as_many_false_closures_as_true(kind):
    spoiler = Spoiler(data_file("pose2/intel.g2o.gz"))
    graph = ft.read(spoiler.path)
    count = graph.factor_count
    for factors in spoiler.false_closures(kind, 1.0, seed=0):
        graph.add(factors)
    player = Replay(smoother := ft.Smoother(robust=True))
    for moment in moments(graph):
        player.play(moment)
    assert map_error(smoother[spoiler.keys].translation, spoiler.places) < 0.005
    assert abs(smoother.factor_count - count) <= 0.01 * spoiler.true_count


def test_replay_writes_the_graph_without_what_it_rejected(tmp_path, capsys):
    from factree.cli.replay import replay

    graph = ft.simulate_pose_graph(200, seed=1).graph
    pose = graph.variables["pose"]
    clean = ft.solve(graph).cost
    graph.add(ft.between(pose[[10, 20]], pose[[150, 190]], ft.SE2.identity(), noise=NOISE))
    ft.write(tmp_path / "spoiled.g2o", graph)
    replay(tmp_path / "spoiled.g2o", output=tmp_path / "out.g2o", robust=True, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert [entry["ids"] for entry in report["rejected"]] == [[10, 150], [20, 190]]
    written = ft.read(tmp_path / "out.g2o")
    assert written.factor_count == graph.factor_count - 2
    assert ft.solve(written, max_iterations=0, initialize=False).cost == pytest.approx(clean, 1e-3)
