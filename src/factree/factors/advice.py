"""What the built-in factors can add to an error about a residual that is not finite."""

import numpy as np

from factree.core.problem import Problem
from factree.factors.projection import DEPTHS, bal_projection, depths
from factree.runtime.arrays import Floats


def failure_advice(problem: Problem, values: Floats) -> str:
    """Sentences to append to the error, or nothing."""
    needs_depth = DEPTHS.keys() - {bal_projection}
    batches = (batch for batch in problem.batches if batch.form.residual.kind in needs_depth)
    behind = sum(np.count_nonzero(depths(batch, values) <= 0) for batch in batches)
    if not behind:
        return ""
    return (
        f" In {behind:,} observations the point is not in front of the camera, and so has no "
        "pixel. ft.behind_camera finds them, for graph.remove."
    )
