"""Where the data is, how processes are started, and how tables are printed."""

import contextlib
import itertools
import json
import signal
import subprocess

from tests.support.places import ENVIRONMENT, ROOT

SCRATCH = ROOT / "build" / "benchmarks"
THREADS = 2


def report_of(*command):
    """The JSON object that a command prints last, or None if it fails."""
    done = subprocess.run(
        list(map(str, command)), env=ENVIRONMENT, cwd=ROOT, capture_output=True, text=True
    )
    has_ended = done.returncode in (0, -signal.SIGALRM, -signal.SIGPROF)
    return json.loads(done.stdout.splitlines()[-1]) if has_ended else None


@contextlib.contextmanager
def time_limit(seconds, report, cpu_time=False):
    """Past the limit this process ends, even inside a library, and `report_of` gives `report`."""
    print(json.dumps(report), flush=True)
    timer = signal.ITIMER_PROF if cpu_time else signal.ITIMER_REAL
    signal.setitimer(timer, seconds)
    yield
    signal.setitimer(timer, 0)


def print_table(title, header, rows):
    print(f"\n## {title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
