"""Compiles what a live fusion needs, by fusing a short simulated drive."""

import functools
import itertools

import numpy as np

from factree.fusion.fit import Settings
from factree.fusion.live import Live
from factree.fusion.noise import GRAVITY
from factree.fusion.series import Series
from factree.incremental.precompile import precompile

_STOPS = 0, 7, 9, 11, 13  # s; the start is long enough for the code that serves arrays


def _circling() -> dict[str, Series]:
    """At a changing speed on a radius of 1 m, with gaps in the IMU, false fixes and skids."""
    rng = np.random.default_rng(0)
    times = np.arange(0, _STOPS[-1], 0.05)
    zeros = np.zeros_like(times)
    angles = times - np.cos(times) / 2
    speeds = 1 + np.sin(times) / 2
    samples = np.column_stack([np.cos(times) / 2, speeds**2, zeros + GRAVITY, zeros, zeros, speeds])
    wheels = np.column_stack([speeds, zeros, zeros, speeds, zeros, zeros, zeros])
    wheels[abs(times % 7 - 0.8) < 0.2, 0] = 10
    places = np.column_stack([np.sin(angles), -np.cos(angles), zeros])
    fixes = np.column_stack([rng.normal(places, 0.01), np.full_like(places, 0.01**2)])
    fixes[20::140, 0] += 50
    return {
        "imu": Series("imu", times, rng.normal(samples, 0.01)).take(abs(times % 7 - 1.3) > 0.2),
        "odometry": Series("odometry", times, wheels),
        "positions": Series("positions", times[::10], fixes[::10]),
    }


@functools.cache
def rehearse() -> None:
    drive = _circling()
    for roles in (list(drive), ["imu", "odometry"]):
        live = Live(Settings(rate=10.0), lag=1.0)
        for begin, end in itertools.pairwise(_STOPS):
            for role in roles:
                live.inbox.add(role, drive[role].between(begin, end))
            live.status()
        assert live.tracker
        live.tracker.without(0.0).advance(live.inbox.usable(), live.inbox.now, 0.0)
        precompile(live.tracker.fit.model.graph)
