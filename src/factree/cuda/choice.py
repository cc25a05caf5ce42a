"""Decides which variables the GPU eliminates first, and how it solves for the others."""

from factree.model.problem import Family, Problem

_LARGEST_POINT = 4

# Forming S should take only milliseconds. Without points, conjugate gradients need so many
# iterations that a large dense matrix is still preferred.
_MOST_DENSE_PRODUCTS = 2e11
_MOST_DENSE_COUPLINGS = 1 << 27
_MOST_DENSE_UNKNOWNS = 20_000


def _used_families(problem: Problem) -> list[Family]:
    used = {family for batch in problem.batches for family, _ in batch.variables}
    return [family for family in problem.families.values() if family in used]


def point_family(problem: Problem) -> Family | None:
    """The family to eliminate first: most of the variables, small, and never two in a factor."""
    if not (families := _used_families(problem)):
        return None
    commonest = max(families, key=lambda family: family.count)
    is_apart = all(batch.families.count(commonest) <= 1 for batch in problem.batches)
    is_most = 2 * commonest.count >= sum(family.count for family in families)
    return commonest if is_apart and is_most and commonest.space.dim <= _LARGEST_POINT else None


def choose_solver(problem: Problem, name: str) -> tuple[str, Family | None]:
    """A named solver, or the fastest for "auto", and its points."""
    points = None if name == "conjugate-gradients" else point_family(problem)
    if name != "auto":
        return name, points
    sizes = {family: family.count * family.space.dim for family in _used_families(problem)}
    eliminated = sizes.pop(points) if points else 0
    kept = sum(sizes.values())
    if (
        kept <= _MOST_DENSE_UNKNOWNS
        and kept * eliminated <= _MOST_DENSE_COUPLINGS
        and kept * kept * eliminated <= _MOST_DENSE_PRODUCTS
    ):
        return "dense-schur", points
    return "iterative-schur" if points else "conjugate-gradients", points
