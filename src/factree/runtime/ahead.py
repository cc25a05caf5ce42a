"""Compiles kernels before they are called, in other processes, since Numba holds the GIL.

A helper compiles for the types in a kernel's annotations, and leaves the code in the cache. If it
fails, or the call brings other types, the caller compiles as it would have without helpers.
"""

import atexit
import contextlib
import fnmatch
import gc
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
_KERNEL = re.compile(r"^@kernel\ndef (\w+)", re.MULTILINE)
_MOST_HELPERS = 7
_MEMORY_OF_A_PROCESS = 1 << 30


def kernel_names(patterns: Iterable[str]) -> list[str]:
    """The full names that match, by pattern. They are read from the source, which imports nothing.

    A pattern, such as "linear.qr.*", leaves out the package's own name.
    """
    names = [
        ".".join([*path.relative_to(_PACKAGE).with_suffix("").parts, function])
        for path in sorted(_PACKAGE.rglob("*.py"))
        for function in _KERNEL.findall(path.read_text("utf-8"))
    ]
    matches = (name for pattern in patterns for name in fnmatch.filter(names, pattern))
    return [f"factree.{name}" for name in dict.fromkeys(matches)]


def _load(name: str) -> None:
    with contextlib.suppress(ImportError):  # its module needs an extra
        pkgutil.resolve_name(name).load()


def serve() -> None:
    """The main function of a helper: compile each kernel that a line names, and echo the line."""
    gc.disable()
    for line in sys.stdin:
        _load(line.strip())
        print(line, end="", flush=True)


def helper_count() -> int:
    from factree.runtime import cache, host  # which the command's --help does without

    # In an application that embeds Python, the executable is that application.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    if not (is_python and cache.is_writable()):
        return 0
    return (
        min(host.thread_count(), host.memory_bytes() // _MEMORY_OF_A_PROCESS, _MOST_HELPERS + 1) - 1
    )


def start_helper(module: str, text: bool = False) -> Any:
    """A process that runs the module's `serve`, with pipes for its input and output."""
    import subprocess

    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {module}; {module}.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        text=text,
    )


class _Queue:
    def __init__(self) -> None:
        self.patterns: list[str] = []  # not yet looked up
        self._lock = threading.Lock()
        self._waiting: list[str] = []
        self._taken: dict[str, threading.Event] = {}  # by helpers, which set it when they are done
        self._helpers: list[Any] = []

    def start(self, apart_from: str) -> None:
        with self._lock:
            names = kernel_names(self.patterns) if self.patterns else []
            self.patterns = []
            self._waiting = [name for name in [*self._waiting, *names] if name != apart_from]
        for _ in range(min(helper_count(), len(names))):
            with contextlib.suppress(OSError):
                self._helpers.append(helper := start_helper(__name__, text=True))
                threading.Thread(target=self._feed, args=[helper], daemon=True).start()

    def _take(self, done: threading.Event | None = None) -> str | None:
        with self._lock:
            name = self._waiting.pop(0) if self._waiting else None
            if name and done:
                self._taken[name] = done
            return name

    def _feed(self, helper: Any) -> None:
        with contextlib.suppress(OSError), helper:
            while name := self._take(done := threading.Event()):
                try:
                    print(name, file=helper.stdin, flush=True)
                    if not helper.stdout.readline():
                        return
                finally:
                    done.set()

    def wait_for(self, name: str) -> bool:
        self.start(apart_from=name)
        if (done := self._taken.get(name)) is None:
            return False
        while not done.is_set() and (other := self._take()):
            _load(other)
        done.wait()
        return True

    def stop(self) -> None:
        self._waiting = []
        for helper in self._helpers:
            helper.kill()


_queue = _Queue()
atexit.register(_queue.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_queue.__init__)  # type: ignore[misc]


def expect(patterns: Iterable[str]) -> None:
    """Have helpers start on these kernels, in order, as soon as the cache lacks any kernel."""
    _queue.patterns += patterns


def wait_for(name: str) -> bool:
    """For a kernel that the cache lacks: whether a helper has tried it by now."""
    return _queue.wait_for(name)


def load_all(patterns: list[str]) -> None:
    """Compile these kernels on all cores, unless the cache has them, and load them."""
    expect(patterns)
    for name in reversed(kernel_names(patterns)):
        _load(name)
    _queue.patterns = []
