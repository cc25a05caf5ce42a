"""What this machine offers: instruction set, vector width, cores and memory."""

import contextlib
import functools
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as llvm
from numba import config

from factree.errors import InvalidValueError, LimitError
from factree.runtime.numba_internals import host_cpu_features

if sys.platform != "win32":
    import resource

# Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES settings steer generated kernels too.
CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def has_feature(name: str) -> bool:
    return f"+{name}" in CPU_FEATURES.split(",")


# Four lanes suit NEON too: two registers a vector still leave room for a whole register tile.
LANE_BITS = 3 if has_feature("avx512f") else 2
LANES = 1 << LANE_BITS

CHECK_BOUNDS = bool(config.BOUNDSCHECK)
DESCRIPTION = f"{platform.machine()} {CPU_NAME} {CPU_FEATURES} {llvm.llvm_version_info}"
# Debug and free-threaded builds of one version of Python lay out their objects differently.
if sys.platform == "win32":
    PYTHON_ABI = f"{sys.implementation.name} {sys.winver}"
else:
    PYTHON_ABI = f"{sys.implementation.cache_tag}{sys.abiflags}"

_MOST_DEFAULT_THREADS = 16
_SURELY_FITS = 1 << 24  # bytes
_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def thread_count(asked: int | None = None) -> int:
    """As asked, or else FACTREE_THREADS, or else the cores that this process can keep busy."""
    setting = os.environ.get("FACTREE_THREADS") if asked is None else str(asked)
    if setting:
        if not setting.isdecimal() or not 1 <= int(setting) <= 1024:
            name = "FACTREE_THREADS" if asked is None else "threads"
            raise InvalidValueError(f"{name} must be from 1 to 1024, not {setting}.")
        return int(setting)
    return min(len(cores()), math.ceil(cpu_quota()), _MOST_DEFAULT_THREADS)


def cores() -> set[int]:
    """The cores that this process may run on."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def _control_groups(controller: str, membership: Path, mount: Path) -> Iterator[Path]:
    """The folders of a Linux process's control groups and of those around them.

    Version 1 has a hierarchy for each set of controllers. Version 2 has one, which lists none.
    """
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (mount / controllers / group for group in (own, *own.parents))


def _numbers_in(group: Path, *files: str) -> list[int]:
    """Empty if a file is absent or says "max"."""
    try:
        return [int(word) for file in files for word in (group / file).read_text().split()]
    except (OSError, ValueError):
        return []


def container_limits(membership: Path, mount: Path) -> Iterator[int]:
    """The memory limit of each control group that has one, in bytes."""
    for group in _control_groups("memory", membership, mount):
        yield from _numbers_in(group, "memory.max") or _numbers_in(group, "memory.limit_in_bytes")


def container_quotas(membership: Path, mount: Path) -> Iterator[float]:
    """The CPU quota of each control group that has one, in cores."""
    version_1 = "cpu.cfs_quota_us", "cpu.cfs_period_us"
    for group in _control_groups("cpu", membership, mount):
        match _numbers_in(group, "cpu.max") or _numbers_in(group, *version_1):
            case [quota, period] if quota > 0:
                yield quota / period


@functools.cache
def cpu_quota() -> float:
    """How many cores the processes of this machine or container can keep busy together."""
    return min([os.cpu_count() or 1, *container_quotas(_MEMBERSHIP, _MOUNT)])


@functools.cache
def _installed_memory() -> int:
    if sys.platform == "win32":  # which does not overcommit, so the allocation itself refuses
        return 1 << 46
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *container_limits(_MEMBERSHIP, _MOUNT)])


def memory_bytes(sharers: int = 1) -> int:
    """This process's share of the machine or container, within its own `ulimit`."""
    share = _installed_memory() // sharers
    if sys.platform == "win32":
        return share
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([share, *(own for own in limits if own != resource.RLIM_INFINITY)])


def require_memory(needed: float, job: str, available: int | None = None) -> None:
    """Refuse at once what would otherwise have the process killed halfway."""
    if needed <= _SURELY_FITS:
        return
    if needed > (available := available or memory_bytes()):
        raise LimitError(
            f"{job} needs at least {needed / 2**30:,.2f} GiB of memory, and there is only "
            f"{available / 2**30:,.2f} GiB."
        )
