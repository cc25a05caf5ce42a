"""What this machine offers: instruction set, vector width, cores and memory."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as llvm

from factree.errors import InvalidValueError, LimitError

if sys.platform != "win32":
    import resource

_V2 = "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_V4 = f"{_V3} avx512bw avx512cd avx512dq avx512f avx512vl"
# What FACTREE_CPU may name on each architecture: LLVM's name, and the features that it needs.
_BASELINES = {
    "x86_64": {
        "x86-64": ("x86-64", ""),
        "x86-64-v2": ("x86-64-v2", _V2),
        "x86-64-v3": ("x86-64-v3", _V3),
        "x86-64-v4": ("x86-64-v4", _V4),
    },
    "aarch64": {"armv8-a": ("generic", "")},
}
TRIPLE: str = llvm.get_process_triple()


def architecture(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def _own_features() -> str:
    try:
        features: str = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask on every system
        return ""
    return features


def baseline(name: str, triple: str, offered: str) -> tuple[str, str]:
    """LLVM's name and features for a baseline, which the `offered` features must cover."""
    known = _BASELINES.get(architecture(triple), {})
    if name not in known:
        choices = ", ".join(["native", *known])
        raise InvalidValueError(f"On this machine FACTREE_CPU is one of {choices}, not {name!r}.")
    llvm_name, features = known[name]
    needed = [f"+{feature}" for feature in features.split()]
    if lacking := [feature[1:] for feature in needed if feature not in offered.split(",")]:
        raise InvalidValueError(
            f"FACTREE_CPU is {name}, but this processor lacks {', '.join(lacking)}. "
            "Name an older baseline."
        )
    return llvm_name, ",".join(needed)


def _target() -> tuple[str, str]:
    if (name := os.environ.get("FACTREE_CPU") or "native") != "native":
        return baseline(name, TRIPLE, _own_features())
    # Numba's own settings steer our code too.
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    return name, os.environ.get("NUMBA_CPU_FEATURES", "" if name == "generic" else _own_features())


CPU_NAME, CPU_FEATURES = _target()


def has_feature(name: str) -> bool:
    return f"+{name}" in CPU_FEATURES.split(",")


# Four lanes suit NEON too: two registers a vector still leave room for a whole register tile.
LANE_BITS = 3 if has_feature("avx512f") else 2
LANES = 1 << LANE_BITS
# Choices go by these and never by LANES, so that every processor makes the same ones.
LEAST_LANES = 4
MOST_LANES = 8

CHECK_BOUNDS = os.environ.get("NUMBA_BOUNDSCHECK", "0") not in ("", "0")
DESCRIPTION = (
    f"{sys.platform} {architecture(TRIPLE)} {CPU_NAME} {CPU_FEATURES} {llvm.llvm_version_info}"
)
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


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX of Windows."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total_physical", ctypes.c_uint64),
        ("other_amounts", ctypes.c_uint64 * 6),
    )


@functools.cache
def _installed_memory() -> int:
    if sys.platform == "win32":
        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            raise ctypes.WinError()
        return int(status.total_physical)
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
