import gc
import os
import signal

# The workers have every core busy, so BLAS's idle threads would only spin in their way.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)  # Numba's compiler makes millions of objects, and keeps many

# A shell starts background jobs with Ctrl-C ignored, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """One worker takes the other builds, while the next fills the cache that all the rest use."""
    items.sort(key=lambda item: item.path.name != "test_builds.py")
