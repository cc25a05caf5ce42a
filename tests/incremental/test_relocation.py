"""A map that turns out to lie far from where it was built moves there whole."""

import numpy as np
import pytest

import factree as ft
from tests.support.driving import close, point, s, x

sigma = ft.Noise.sigma
STEP = ft.SE2.from_xytheta([1, 0, 0.02])
BEACONS = np.array([[2.0, 8.0], [4.0, -7.0], [6.0, 10.0]])


def mapped(lag):
    """Poses and beacons in a frame of their own, which only a vague prior ties to the world."""
    smoother = ft.Smoother(lag_steps=lag)
    smoother.set(s[0], 0.0, permanent=True)  # a bound elsewhere changes nothing
    smoother.bound(s[0], lower=0)
    poses = [ft.SE2.identity()]
    smoother.set(x[0], poses[0])
    smoother.add(ft.prior(x[0], poses[0], noise=sigma([1e7, 1e7, 10])))
    smoother.set(point[0:3], BEACONS, permanent=True)
    for k in range(12):
        if k:
            poses.append(poses[-1] @ STEP)
            smoother.set(x[k], poses[k])
            smoother.add(ft.between(x[k - 1], x[k], STEP, noise=sigma([0.01, 0.01, 0.001])))
        ranges = np.linalg.norm(BEACONS - poses[k].translation, axis=1)
        smoother.add(ft.range(x[k], point[0:3], ranges, noise=sigma(0.01)))
        smoother.update()
    return smoother, poses


@pytest.mark.parametrize("lag", [None, 6])
@pytest.mark.parametrize("turn", [0, 1, 3])
@pytest.mark.parametrize("news", ["fix", "beacons", "positions"])
def test_beacons_stay_on_their_side_of_the_track(news, turn, lag):
    smoother, poses = mapped(lag)
    world = ft.SE2.from_xytheta([4e5, -6e6, turn])
    if news == "fix":
        smoother.set(x[10], world @ poses[10])
        smoother.fix(x[10])
    elif news == "beacons":
        smoother.set(point[0:2], world @ BEACONS[:2])
        smoother.fix(point[0:2])
    else:
        for k in (7, 11):
            smoother.add(ft.position(x[k], (world @ poses[k]).translation, noise=sigma(0.01)))
    smoother.update()
    close(smoother[point[0:3]], world @ BEACONS, 1e-2)
    close((world @ poses[11]).local(smoother[x[11]]), 0, 1e-2)


def test_a_waiting_beacon_turns_with_its_observer():
    smoother = ft.Smoother()
    smoother.set(x[0], [0, 0, 0])
    smoother.set(point[0], [0, 5])
    first = smoother.add(ft.prior(x[0], [0, 0, 0], noise=sigma(1.0)))
    smoother.add(ft.range(x[0], point[0], 5.0, noise=sigma(0.1)))
    smoother.update()
    smoother.replace(first, ft.prior(x[0], [3, 0, 2], noise=sigma(1.0)))
    smoother.update()
    close(smoother[x[0]].inverse() @ smoother[point[0]], [0, 5], 0.3)
