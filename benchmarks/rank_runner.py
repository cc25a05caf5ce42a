"""Reads, solves and writes on one thread a process, and prints a report of each job as JSON.

Usage: [mpiexec -n N] python -m benchmarks.rank_runner alone|ranks OUT PROBLEM SOLVER ...
"""

import functools
import json
import sys
from types import SimpleNamespace

import factree as ft
from benchmarks.peers.runner import megabytes, timed


def measure(path, solver, out, comm):
    meter = comm or SimpleNamespace(bytes=0, calls=0)
    marks = []
    graph, reading = timed(functools.partial(ft.read, path, comm=comm))

    def mark(_):
        marks.append((meter.bytes, meter.calls))

    options = {"linear_solver": solver, "threads": 1, "comm": comm, "callback": mark}
    solution, solving = timed(functools.partial(ft.solve, graph, **options))
    _, writing = timed(functools.partial(ft.write, out, graph, solution, comm=comm))
    peak = megabytes("VmHWM:")
    later = max(len(marks) - 1, 1)
    return {
        "read": reading,
        "solve": solving,
        "write": writing,
        "cost": solution.cost,
        "iterations": solution.iterations,
        "solver": solution.linear_solver,
        "megabytes": max(comm.allgather(peak)) if comm else peak,
        "bytes": (marks[-1][0] - marks[0][0]) / later,
        "calls": (marks[-1][1] - marks[0][1]) / later,
    }


def main(place, out, *jobs):
    comm = None
    if place == "ranks":
        from tests.support.counting_comm import MPI, CountingComm

        comm = CountingComm(MPI.COMM_WORLD)
    reports = [measure(*job, out, comm) for job in zip(jobs[::2], jobs[1::2], strict=True)]
    if comm is None or comm.rank == 0:
        print(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
