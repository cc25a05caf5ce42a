"""What this machine offers: instruction set, vector width, cores and memory."""

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as llvm
from numba.core import codegen, config

from factree.errors import InvalidValueError, LimitError

if sys.platform != "win32":
    import resource

# Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES settings steer generated kernels too.
CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
)


def has_feature(name: str) -> bool:
    return f"+{name}" in CPU_FEATURES.split(",")


# Four lanes suit NEON too: two registers a vector still leave room for a whole register tile.
LANE_BITS = 3 if has_feature("avx512f") else 2
LANES = 1 << LANE_BITS

CHECK_BOUNDS = bool(config.BOUNDSCHECK)
DESCRIPTION = f"{platform.machine()} {CPU_NAME} {CPU_FEATURES} {llvm.llvm_version_info}"

_MOST_DEFAULT_THREADS = 16
_SURELY_FITS = 1 << 24  # bytes


def thread_count(asked: int | None = None) -> int:
    """As asked, or else FACTREE_THREADS, or else the cores that this process may use."""
    setting = os.environ.get("FACTREE_THREADS") if asked is None else str(asked)
    if setting:
        if not setting.isdecimal() or not 1 <= int(setting) <= 1024:
            name = "FACTREE_THREADS" if asked is None else "threads"
            raise InvalidValueError(f"{name} must be from 1 to 1024, not {setting}.")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_THREADS)


def container_limits(membership: Path, mount: Path) -> Iterator[int]:
    """The memory limits of the control groups that a Linux process is in, in both versions."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if file := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
                for group in (own := Path(name.lstrip("/")), *own.parents):
                    with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                        yield int((mount / controller / group / file).read_text())


@functools.cache
def _installed_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *container_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def memory_bytes() -> int:
    """What the machine, a container and `ulimit` allow this process."""
    if sys.platform == "win32":  # which does not overcommit, so the allocation itself refuses
        return 1 << 46
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([_installed_memory(), *(own for own in limits if own != resource.RLIM_INFINITY)])


def require_memory(needed: float, job: str, available: int | None = None) -> None:
    """Refuse at once what would otherwise have the process killed halfway."""
    if needed <= _SURELY_FITS:
        return
    if needed > (available := available or memory_bytes()):
        raise LimitError(
            f"{job} needs at least {needed / 2**30:,.2f} GiB of memory, and there is only "
            f"{available / 2**30:,.2f} GiB."
        )
