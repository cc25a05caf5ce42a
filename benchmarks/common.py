"""Where the data is, how processes are started, and how tables are printed."""

import itertools
import json
import subprocess

from tests.support.places import ENVIRONMENT, ROOT

SCRATCH = ROOT / "build" / "benchmarks"
THREADS = 2


def report_of(*command):
    """The JSON object that a command prints last, or None if it fails."""
    done = subprocess.run(
        list(map(str, command)), env=ENVIRONMENT, cwd=ROOT, capture_output=True, text=True
    )
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None


def print_table(title, header, rows):
    print(f"\n## {title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
