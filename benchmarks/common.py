"""Where the data is, how processes are started, and how tables are printed."""

import itertools
import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("FACTREE_DATA", ROOT.parent / "shared" / "data"))
SCRATCH = ROOT / "build" / "benchmarks"
THREADS = 2

# Forcing OpenBLAS's kernel would slow the peers; Ceres is fastest with BLAS on one thread.
ENVIRONMENT = {
    **{k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")},
    "OPENBLAS_NUM_THREADS": "1",
}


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
