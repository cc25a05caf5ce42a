"""A pytest plugin that lets kernels use their threads while bounds are checked.

The pool otherwise runs them serially, because a worker that raised would leave the caller waiting.
Here such an error ends the process instead.
"""

import os
import sys
import threading
import traceback
from types import SimpleNamespace

from factree.runtime import thread_pool


def end_process(failure):
    traceback.print_exception(failure.exc_value, file=sys.__stderr__)
    sys.__stderr__.flush()
    os._exit(1)


def pytest_sessionstart():
    thread_pool.host = SimpleNamespace(CHECK_BOUNDS=False)
    threading.excepthook = end_process
