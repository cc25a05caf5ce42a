"""Whether "converged" is true: seeded problems and every linear solver, against an oracle."""

from benchmarks.common import print_table
from tests.differential.batch_scenarios import KINDS, LINEAR_SOLVERS, scenario_of

SEEDS_BY_SIZE = {1: 45, 5: 3}


def run(seeds_by_size=SEEDS_BY_SIZE):
    rows = []
    for kind in KINDS:
        scenarios = {
            (seed, size): scenario_of(kind, seed, size)
            for size, count in seeds_by_size.items()
            for seed in range(count)
        }
        for solver in LINEAR_SOLVERS:
            verdicts = {key: scenario.judge(solver) for key, scenario in scenarios.items()}
            for key, verdict in verdicts.items():
                if verdict.grade != "right":
                    print(kind, key, solver, verdict, scenarios[key].traits, flush=True)
            grades = [verdict.grade for verdict in verdicts.values()]
            rows.append([kind, solver, *map(grades.count, ("right", "gave up", "false"))])
    header = ["problem", "linear solver", "right", "not converged, and says so", "false verdict"]
    print_table("Verdicts of batch solves", header, rows)
