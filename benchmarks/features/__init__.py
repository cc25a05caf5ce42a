"""Every feature at three sizes, with a peer beside it. Each module lists its jobs as `JOBS`."""

import importlib
import re
import statistics
import time

from benchmarks.common import print_table

TABLES = {
    "geometry": "Geometry",
    "graphs": "Building, solving and querying graphs",
    "files": "Files",
    "maps": "Trajectories, maps and logs",
    "pictures": "Pictures and the report",
    "commands": "Commands, each in a new process",
}

_SECONDS_EACH = 0.1  # a job is repeated only while it has taken less than this
_LEAST_SAMPLE = 1e-3  # quicker jobs are timed in loops


def _seconds(job, repeats, clock):
    """The median. The first run is a warm-up, unless it alone takes a second."""

    def sample(count):
        began = clock()
        for _ in range(count):
            job()
        return (clock() - began) / count

    if (first := sample(1)) > 1:
        return first
    times = [sample(1)]
    count = int(_LEAST_SAMPLE / times[0]) + 1
    while len(times) < repeats and count * sum(times) < _SECONDS_EACH:
        times.append(sample(count))
    return statistics.median(times)


def _duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 999e-6 else (1e3, "ms") if seconds < 0.999 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def _cell(job, size, repeats, clock):
    ours = _seconds(job.ours(size), repeats, clock)
    if job.theirs is None:
        return _duration(ours)
    try:
        theirs = _seconds(job.theirs(size), repeats, clock)
    except ModuleNotFoundError:
        return f"{_duration(ours)} (not installed)"
    return f"{_duration(ours)} ({theirs / ours:.{1 if theirs < 10 * ours else 0}f}x)"


def _row(job, repeats, clock):
    if job.sizes[0] > 1:
        job.ours(job.sizes[0])()  # loads the code, which may take longer than a warm-up may
    cells = [_cell(job, size, repeats, clock) for size in job.sizes]
    sizes = ", ".join(f"{size:,}".replace(",", " ") for size in job.sizes)
    return [job.name, job.peer or "-", sizes, *cells, *[""] * (3 - len(cells))]


def run(table, repeats, only="", cpu_time=False):
    """`only` is a pattern for the jobs' names."""
    jobs = importlib.import_module(f"{__name__}.{table}").JOBS
    if chosen := [job for job in jobs if re.search(only, job.name)]:
        clock = time.process_time if cpu_time and table != "commands" else time.perf_counter
        header = ["job", "peer", "sizes", "small", "usual", "large"]
        print_table(TABLES[table], header, (_row(job, repeats, clock) for job in chosen))
