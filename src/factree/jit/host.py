"""What this machine offers: instruction set, vector width, cores and memory."""

import os
import platform
import sys

import llvmlite.binding as llvm
from numba.core import codegen, config

from factree.errors import InvalidValueError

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


def memory_bytes() -> int:
    """Physical memory. Windows does not overcommit, so there the allocation itself refuses."""
    if sys.platform == "win32":
        return 1 << 46
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
