"""Bundle adjustment on MPI ranks, against the same solve in one process."""

import statistics
import sys
import time

from benchmarks.bundles import REAL
from benchmarks.common import SCRATCH, print_table, report_of
from tests.support.places import DATA, MPIEXEC

SOLVERS = ["dense-schur", "sparse-schur", "iterative-schur"]


def _launcher(ranks):
    """No ranks means one process without MPI."""
    return [MPIEXEC, "-n", ranks, sys.executable] if ranks else [sys.executable]


def _measure(ranks, jobs):
    runner = "-m", "benchmarks.rank_runner", "ranks" if ranks else "alone", SCRATCH / "solved.bal"
    return report_of(*_launcher(ranks), *runner, *(word for job in jobs for word in job))


def _simulated(cameras, points):
    import factree

    if not (path := SCRATCH / f"simulated-{cameras}-{points}.bal").exists():
        factree.write(path, factree.simulate_bundle(cameras, points).graph)
    return path


def run_files():
    names = [name for name, file in REAL.items() if (DATA / file).exists()]
    labels = [(name, solver) for name in names for solver in SOLVERS]
    jobs = [(DATA / REAL[name], solver) for name, solver in labels]
    rows = []
    for label, alone, *others in zip(
        labels, *(_measure(ranks, jobs) for ranks in (0, 1, 2, 4)), strict=True
    ):
        gaps = (f"{abs(other['cost'] / alone['cost'] - 1):.0e}" for other in others)
        rows.append([*label, f"{alone['cost']:.9g}", *gaps, f"{others[-1]['bytes']:,.0f}"])
    header = ["problem", "solver", "cost alone", "1 rank", "2", "4", "bytes an iteration"]
    print_table("Relative differences from the cost of one process", header, rows)


def _command_seconds(ranks, path):
    command = "-m", "factree", "solve", path, "-o", SCRATCH / "solved.bal", "--json", "--threads", 1
    began = time.perf_counter()
    report_of(*_launcher(ranks), *command, *["--mpi"] * bool(ranks))
    return time.perf_counter() - began


def run_scale(repeats, rank_counts=(0, 1, 2, 4)):
    """The counts take turns, so that a slow spell of the machine falls on all."""
    path = _simulated(1778, 1_000_000)
    runs = {ranks: [] for ranks in rank_counts}
    _measure(2, [(_simulated(20, 2000), "iterative-schur")])  # fills the kernel cache
    for _ in range(repeats):
        for ranks, reports in runs.items():
            (report,) = _measure(ranks, [(path, "auto")])
            reports.append(report | {"command": _command_seconds(ranks, path)})
    phases = "read", "solve", "write", "command"
    rows = [
        [
            ranks or "no MPI",
            *(f"{statistics.median(run[phase] for run in reports):.2f}" for phase in phases),
            f"{max(run['megabytes'] for run in reports):,.0f}",
            f"{reports[0]['cost']:.10g} ({reports[0]['iterations']}, {reports[0]['solver']})",
        ]
        for ranks, reports in runs.items()
    ]
    header = ["ranks", *(f"{phase} s" for phase in phases), "peak MiB a rank", "cost"]
    print_table("1,778 cameras, 5 million observations", header, rows)


def run_traffic():
    sizes = (445, 250_000), (1778, 250_000), (1778, 1_000_000)
    reports = _measure(2, [(_simulated(*size), "iterative-schur") for size in sizes])
    rows = [
        [*size, f"{report['bytes']:,.0f}", f"{report['bytes'] / size[0]:,.0f}", report["calls"]]
        for size, report in zip(sizes, reports, strict=True)
    ]
    header = ["cameras", "points", "bytes", "bytes a camera", "collectives"]
    print_table("What a rank hands to MPI in an iteration of iterative-schur", header, rows)


def run(repeats):
    if not MPIEXEC:
        print("\nSkipped MPI: it needs mpi4py and mpiexec.")
        return
    run_files()
    run_scale(repeats)
    run_traffic()
