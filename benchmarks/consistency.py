"""Whether the errors of simulated inertial runs are as large as their covariances say."""

import numpy as np
from scipy.stats import chi2

from benchmarks.common import print_table
from tests.support.consistency import JOBS


def run(runs=100, seconds=600.0):
    low, high = np.divide(chi2.interval(0.95, 15 * runs), runs)
    rows = [
        [name, f"{np.mean([job(seconds, seed) for seed in range(runs)]):.2f}"]
        for name, job in JOBS.items()
    ]
    title = f"Mean normalised squared error after {seconds:g} s, of {runs} runs"
    print_table(f"{title}: 95% lie in {low:.2f} to {high:.2f}", ["job", "15 states"], rows)
