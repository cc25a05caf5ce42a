"""Explains why no values meet all the constraints."""

import numpy as np

from factree.nonlinear.augmented_lagrangian import AugmentedLagrangian

_CONFLICTING = 1e-3  # of the largest violation
_MOST_NAMED = 5


def name_conflict(method: AugmentedLagrangian) -> str:
    """The constraints that stay violated, and the bounds that their variables push against."""
    solver = method.solver
    problem = solver.problem
    penalty = method.penalty
    sizes = method.errors() / method.deviations * method.is_unmet()
    is_conflicting = sizes > _CONFLICTING * sizes.max()
    found = []  # the worst of each kind first, so that a long chain of one kind hides no other
    for number, (batch, rows) in enumerate(zip(problem.batches, penalty.rows, strict=True)):
        own = (sizes * is_conflicting)[rows].reshape(batch.count, -1).max(axis=1)
        worst = np.argsort(-own, kind="stable")[: np.count_nonzero(own)]
        found += [(rank, number, row) for rank, row in enumerate(worst.tolist())]
    names = [
        f"{problem.batches[number].describe(row)} ({problem.batches[number].form.constraint} 0)"
        for _, number, row in sorted(found)[:_MOST_NAMED]
    ]
    if len(found) > _MOST_NAMED:
        names.append(f"{len(found) - _MOST_NAMED:,} more")
    push = penalty.gradient(penalty.shifted * is_conflicting)
    room = solver.state.room()
    is_pushed = ((room.lower == 0) & (push > 0)) | ((room.upper == 0) & (push < 0))
    if is_pushed.any():
        variables = solver.state.sum_by_variable(is_pushed.astype(np.float64)) > 0
        names.append(f"the bounds of {problem.name_variables(variables)}")
    if (is_conflicting & (penalty.row_squares(np.ones(solver.unknown_count)) == 0)).any():
        names.append("one of them has no slope here, so free its variables or start elsewhere")
    return "; ".join(names)
