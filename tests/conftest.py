"""Runs of the tests under other compiler settings take minutes, so they start first, alongside."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.common import ROOT

# A shell starts background jobs with Ctrl-C ignored, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("rerun") is not None)


@pytest.fixture(scope="session", autouse=True)
def reruns(request):
    """By test: the future result of the run that its `rerun(*tests, **environment)` mark names."""
    pool, futures = ThreadPoolExecutor(1), {}
    for item in request.session.items:
        if (mark := item.get_closest_marker("rerun")) and not item.get_closest_marker("skip"):
            command = [sys.executable, "-m", "pytest", "-qx", *mark.args]
            options = {"cwd": ROOT, "capture_output": True, "text": True}
            futures[item] = pool.submit(
                subprocess.run, command, env=os.environ | mark.kwargs, **options
            )
    yield futures
    pool.shutdown(wait=False, cancel_futures=True)
