"""PGMax on the grid of benchmarks/discrete.py. Building and compiling are not timed."""

import json
import statistics
import sys
import time

import jax
import numpy as np
from pgmax import fgraph, fgroup, infer, vgroup

fields = np.load(sys.argv[1])
coupling = float(sys.argv[2])
side = len(fields)
x = vgroup.NDVarArray(num_states=2, shape=(side, side))
graph = fgraph.FactorGraph(variable_groups=x)
pairs = [[x[i, j], x[i + 1, j]] for i in range(side - 1) for j in range(side)]
pairs += [[x[i, j], x[i, j + 1]] for i in range(side) for j in range(side - 1)]
table = coupling * np.array([[1.0, -1.0], [-1.0, 1.0]])
graph.add_factors(fgroup.PairwiseFactorGroup(pairs, log_potential_matrix=table))
solver = infer.build_inferer(graph.bp_state, backend="bp")
start = solver.init(evidence_updates={x: fields})


@jax.jit
def propagate(arrays):
    arrays = solver.run(arrays, num_iters=100, damping=0.5, temperature=1.0)
    return infer.get_marginals(solver.get_beliefs(arrays))[x]


times = []
for _ in range(4):
    began = time.perf_counter()
    marginals = np.asarray(propagate(start))
    times.append(time.perf_counter() - began)
print(json.dumps({"seconds": statistics.median(times[1:]), "marginals": marginals.tolist()}))
