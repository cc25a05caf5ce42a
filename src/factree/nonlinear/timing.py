"""Adds up the time that each phase of a solve takes."""

import time
from collections import defaultdict


class Stopwatch:
    """Time counts toward the phase that was named last."""

    def __init__(self, phase: str) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.began = self._since = time.perf_counter()
        self._phase = phase

    def start(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[self._phase] += now - self._since
        self._phase = phase
        self._since = now

    def move(self, seconds: float, phase: str) -> None:
        """Count some of the time since the last `start` toward another phase."""
        self.seconds[phase] += seconds
        self._since += seconds
