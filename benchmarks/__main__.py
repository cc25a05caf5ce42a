"""Prints the tables of docs/design/benchmarks.md."""

import argparse

from benchmarks import (
    bundles,
    certificates,
    consistency,
    constraints,
    discrete,
    features,
    gpu,
    inertial,
    learning,
    live,
    live_accuracy,
    live_cameras,
    live_outliers,
    logs,
    lookups,
    mixtures,
    mpi,
    outliers,
    pieces,
    pose_graphs,
    scaling,
    start_up,
    uncertainty,
    verdicts,
)
from benchmarks.common import SCRATCH

SUITES = {
    "headline": lambda repeats: pose_graphs.run(pose_graphs.HEADLINE, repeats),
    "others": lambda repeats: pose_graphs.run(pose_graphs.OTHERS, repeats),
    "noisy": lambda repeats: pose_graphs.run(pose_graphs.NOISY, repeats),
    "uncertainty": uncertainty.run,
    "certificates": certificates.run,
    "layers": lambda repeats: learning.run(repeats, arguments.cpu_time),
    "verdicts": lambda _: verdicts.run(),
    "live": lambda _: live.run_full(),
    "fixed-lag": lambda _: live.run_fixed_lag(),
    "live-cameras": lambda _: live_cameras.run(),
    "live-draws": lambda _: live_accuracy.run_draws(),
    "dead-reckoning": lambda _: live_accuracy.run_dead_reckoning(),
    "endurance": lambda _: live.run_endurance(),
    "inertial": inertial.run,
    "fusion": lambda _: logs.run_fusion(),
    "open3d": lambda repeats: logs.run_open3d(min(repeats, 3)),
    "deform": lambda repeats: logs.run_deform(min(repeats, 3)),
    "lookups": lookups.run,
    "consistency": lambda _: consistency.run(),
    "constraints": constraints.run,
    "pieces": pieces.run,
    "batched-graphs": pieces.run_pose_graphs,
    "mixtures": mixtures.run,
    "outliers": lambda _: outliers.run(arguments.only),
    "live-outliers": lambda _: live_outliers.run(arguments.only, arguments.seeds),
    "live-outlier-draws": lambda _: live_outliers.run_draws(25 * arguments.seeds),
    "gnc": lambda _: outliers.run_beside_gtsam(),
    "sparse-map": lambda _: outliers.run_on_sparse_map(),
    "discrete": discrete.run,
    "loopy": discrete.run_loopy,
    "discrete-scaling": discrete.run_scaling,
    "start-up": start_up.run,
    "scaling": lambda _: scaling.run(),
    "bal": bundles.run_real,
    "colmap": bundles.run_colmap,
    "bal-350": lambda _: bundles.run_simulated(350),
    "bal-1800": lambda _: bundles.run_simulated(1800),
    "gpu": lambda repeats: gpu.run_files(min(repeats, 3)),
    "gpu-1778": lambda repeats: gpu.run_simulated(1778, repeats, [1, 2, 4, 8, 16]),
    "gpu-13682": lambda repeats: gpu.run_simulated(13_682, repeats, [16]),
    "mpi": lambda repeats: mpi.run(min(repeats, 3)),
    **{
        table: lambda repeats, table=table: features.run(
            table, repeats, arguments.only, arguments.cpu_time
        )
        for table in features.TABLES
    },
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
parser.add_argument("--repeats", type=int, default=11, help="timed runs after the warm-up")
parser.add_argument(
    "--only", default="", help="a pattern for rows of the feature and outlier tables"
)
parser.add_argument("--seeds", type=int, default=1, help="of each draw in live-outliers")
parser.add_argument("--cpu-time", action="store_true", help="time features and layers so")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()}")
SCRATCH.mkdir(parents=True, exist_ok=True)
for suite in arguments.suites or SUITES:
    SUITES[suite](arguments.repeats)
