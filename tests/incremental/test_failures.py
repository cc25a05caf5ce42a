"""An update that fails or is interrupted leaves the smoother as it was."""

import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest

import factree as ft
from tests.support.driving import ODOMETRY, STEP, close, drive, point, state, x
from tests.support.oracles import UNIT


@ft.factor
def root(pose: ft.SE2, limit: ft.Scalar):
    return np.sqrt(limit - pose.x)


class Rigid(ft.Manifold):
    size = dim = 1


def _point_in_space(smoother):
    smoother.set(ft.Variables("point", ft.Vec3)[0], [0, 0, 0])
    smoother.fix(x[99])


def _floating_pair(smoother):
    smoother.set(x[70:72], ft.SE2.identity())
    smoother.add(ft.between(x[70], x[71], STEP, noise=UNIT))


@pytest.mark.parametrize("lag", [None, 6])
@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (
            lambda live: live.add(root(x[19], -99.0, noise=UNIT)),
            ft.NumericalError,
            r"root factor.*x\[19\]",
        ),
        (
            lambda live: live.add(ft.between(x[19], x[99], STEP, noise=UNIT)),
            ft.UnknownVariableError,
            r"x\[99\]",
        ),
        (lambda live: live.fix(x[99]), ft.UnknownVariableError, r"x\[99\]"),
        (
            lambda live: live.add(ft.prior(x[19], [1e150, 0, 0], noise=ft.Noise.sigma(1e-9))),
            ft.NumericalError,
            r"x\[19\]",
        ),
        (_floating_pair, ft.UnderconstrainedError, r"x\[70\.\.71\] can move together"),
        (
            lambda live: live.set(ft.Variables("rigid", Rigid)[0], Rigid([0.0])),
            ft.VariableTypeError,
            "must define retract",
        ),
        (_point_in_space, ft.UnknownVariableError, r"x\[99\]"),
    ],
)
def test_a_failed_update_leaves_no_trace(lag, spoil, error, words):
    smoother, twin = (drive(ft.Smoother(lag_steps=lag), 0, 20) for _ in range(2))
    smoother.set(x[20], STEP)
    smoother.set(x[18], STEP)
    smoother.fix(x[17])
    dropped = smoother.add(ft.between(x[19], x[20], STEP, noise=UNIT))
    spoil(smoother)
    with pytest.raises(error, match=words):
        smoother.update()
    with pytest.raises(ft.HandleError, match="dropped"):
        smoother.remove(dropped)
    for each in (smoother, twin):
        each.set(point[0], [1.0, 2.0])
        each.add(ft.prior(point[0], [1.0, 3.0], noise=UNIT))
    for end in (20, 40):
        first, second = (drive(each, 20, end) for each in (smoother, twin))
        assert np.array_equal(first[first.keys(x)].params, second[second.keys(x)].params)


def test_a_measurement_of_an_expired_variable_is_refused_by_name():
    smoother = drive(ft.Smoother(lag_steps=5), 0, 20)
    smoother.set(x[20], STEP)
    smoother.add(ft.between(x[19], x[20], STEP, noise=UNIT))
    for late in (x[2], x[[18, 2]]):
        with pytest.raises(ft.UnknownVariableError, match=r"x\[2\].*left the window"):
            smoother.add(ft.between(late, x[19], STEP, noise=UNIT))
    smoother.update()
    assert smoother.keys(x) == x[16:21]


@pytest.mark.parametrize("steps", [5, 30])
def test_an_unanchored_pair_far_ahead_does_not_drop_the_track(steps):
    smoother = ft.Smoother(lag_seconds=2.0)
    for k in range(steps):
        drive(smoother, k, k + 1, time=0.1 * k)
    before = smoother.keys(x)
    smoother.set(x[900:902], ft.SE2.identity(), time=50.0)
    smoother.add(ft.between(x[900], x[901], STEP, noise=UNIT))
    with pytest.raises(ft.UnderconstrainedError, match=r"x\[900\.\.901\]"):
        smoother.update()
    assert smoother.keys(x) == before


def test_stamps_too_coarse_for_the_lag_are_refused():
    with pytest.raises(ft.InvalidValueError, match="float32"):
        ft.Smoother(lag_seconds=2.0).set(x[0], STEP, time=np.float32(1.7e9))


def test_an_old_factor_that_turns_nan_does_not_block_new_ones():
    smoother = drive(ft.Smoother(), 0, 2)
    smoother.add(root(x[1], 1.001, noise=ft.Noise.sigma(1e-3)))
    smoother.update()
    assert drive(smoother, 2, 30).variable_count == 30


# A signal can land in a weak reference's callback, where Python reports and drops it.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_all_or_nothing():
    graph, _ = ft.simulate_pose_graph(3000, window=None)
    pose = graph.variables["pose"]
    (a, b) = graph.keys_of(graph.factors[0])
    closures = ft.between(a, b, ft.solve(graph)[a].inverse() @ ft.solve(graph)[b], noise=ODOMETRY)
    rehearsal = ft.Smoother()
    smoother = ft.Smoother()
    interrupted = 0

    def stage(smoother):
        smoother.set(pose[1:3000], graph[pose[1:3000]])
        smoother.add(closures)

    for each in (rehearsal, smoother):
        each.set(pose[0], ft.SE2.identity())
        each.fix(pose[0])
        each.update()
    stage(rehearsal)
    rehearsal.update()  # so that the signals find factree at work, and not Numba's compiler
    for delay in np.geomspace(1e-4, 1, 30):
        stage(smoother)
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            smoother.update()
            timer.join()
        except KeyboardInterrupt:
            smoother.discard()  # it may have come before the update began
            interrupted += 1
        if smoother.variable_count > 1:
            break
        assert (smoother.factor_count, smoother.cost) == (0, 0)
    smoother.update()
    assert interrupted > 1
    assert (smoother.variable_count, smoother.factor_count) == (3000, len(a))
    assert smoother.cost < 1e-3


def test_ctrl_c_at_every_call_of_an_update_that_grows_its_arrays():
    def staged():
        smoother = ft.Smoother()
        smoother.set(state[0], np.zeros(3))
        smoother.add(ft.prior(state[0], np.zeros(3), noise=UNIT))
        smoother.update()
        return stage(smoother)

    def stage(smoother):
        smoother.set(state[1:70], np.zeros(3))
        smoother.add(ft.between(state[0:69], state[1:70], np.ones(3), noise=UNIT))
        return smoother

    def interrupt(frame, event, _):
        if event == "call" and "factree" in frame.f_code.co_filename and next(calls) == chosen:
            raise KeyboardInterrupt

    staged().update()
    for chosen in itertools.count():
        smoother = staged()
        calls = itertools.count()
        try:
            sys.setprofile(interrupt)
            smoother.update()
        except KeyboardInterrupt:
            smoother.discard()
        else:
            break
        finally:
            sys.setprofile(None)
        if smoother.variable_count == 1:
            assert (smoother.factor_count, smoother.cost) == (1, 0), chosen
            stage(smoother).update()
        close(smoother[state[69]], np.full(3, 69.0))
    assert chosen > 100


@pytest.mark.parametrize(
    "options",
    [
        {"lag_steps": 0},
        {"lag_seconds": -1},
        {"lag_steps": 2, "lag_seconds": 1},
        {"method": "lm"},
        {"relinearize_threshold": np.nan},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ft.InvalidValueError, match=next(iter(options))):
        ft.Smoother(**options)
