"""Builds a Ceres driver against the environment that CERES_PREFIX names."""

import os
import subprocess
from pathlib import Path


def build(folder, name="ceres_driver"):
    """The driver's path, or None if Ceres is not installed."""
    if "CERES_PREFIX" not in os.environ:
        return None
    prefix = Path(os.environ["CERES_PREFIX"])
    source = Path(__file__).with_name(f"{name}.cc")
    driver = folder / name
    if not driver.exists() or driver.stat().st_mtime < source.stat().st_mtime:
        command = [prefix / "bin/c++", "-std=c++17", "-O3", "-march=native", "-DNDEBUG"]
        # The library was built for 16-byte alignment, and frees what the driver allocates.
        command += ["-DEIGEN_MAX_ALIGN_BYTES=16", "-DGLOG_USE_GLOG_EXPORT", source, "-o", driver]
        command += [f"-I{prefix}/include", f"-I{prefix}/include/eigen3", f"-L{prefix}/lib"]
        subprocess.run([*command, f"-Wl,-rpath,{prefix}/lib", "-lceres", "-lglog"], check=True)
    return driver
