"""Decides which variables the GPU eliminates first, and how it solves for the others."""

from factree.backends.cuda.resources import free_bytes, require_dense_algebra
from factree.core.problem import Family, Problem
from factree.nonlinear.point_detection import point_families

# Forming S should take only milliseconds. Without points, conjugate gradients need so many
# iterations that a large dense matrix is still preferred.
_MOST_DENSE_PRODUCTS = 2e11
_MOST_DENSE_COUPLINGS = 1 << 27
_MOST_DENSE_UNKNOWNS = 20_000


def _used_families(problem: Problem) -> list[Family]:
    used = {family for batch in problem.batches for family, _ in batch.variables}
    return [family for family in problem.families.values() if family in used]


def point_family(problem: Problem) -> Family | None:
    """The one to eliminate first. The GPU's kernels take at most one point in a factor."""
    for family in point_families(problem):
        if all(batch.families.count(family) <= 1 for batch in problem.batches):
            return family
    return None


def _dense_bytes(problem: Problem, kept: int, eliminated: int) -> int:
    """The peak of a dense solve. Each of its arrays has up to three temporaries of its size."""
    numbers = 4 * kept * (kept + eliminated)
    for batch in problem.batches:  # the Jacobians, and their products for one variable at a time
        residual = batch.form.residual
        numbers += batch.count * (sum(residual.dims) + 1) * (residual.size + 4 * max(residual.dims))
    return 8 * numbers


def _fastest(problem: Problem, points: Family | None) -> str:
    sizes = {family: family.count * family.space.dim for family in _used_families(problem)}
    eliminated = sizes.pop(points) if points else 0
    kept = sum(sizes.values())
    if (
        kept <= _MOST_DENSE_UNKNOWNS
        and kept * eliminated <= _MOST_DENSE_COUPLINGS
        and kept * kept * eliminated <= _MOST_DENSE_PRODUCTS
        and _dense_bytes(problem, kept, eliminated) <= free_bytes()
    ):
        return "dense-schur"
    return "iterative-schur" if points else "conjugate-gradients"


def choose_solver(problem: Problem, name: str) -> tuple[str, Family | None]:
    """A named solver, or for "auto" the fastest that fits in memory, and its points."""
    points = None if name == "conjugate-gradients" else point_family(problem)
    chosen = _fastest(problem, points) if name == "auto" else name
    if chosen == "dense-schur":
        require_dense_algebra()
    return chosen, points
