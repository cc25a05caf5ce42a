"""Why residuals fail the chi-square check: which factors misfit, and what would explain it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from factree.core.problem import Batch, Problem
from factree.factors.mistakes import MISTAKES
from factree.nonlinear.chi_square import upper_quantile
from factree.runtime.arrays import Floats

_LEAST_SHARE = 0.2  # of the largest excess, for another kind to be named
_MOST_NAMED = 3


class _Kind(NamedTuple):
    name: str
    size: int
    squares: Floats
    closes_loops: bool

    def excess(self, redundancy: float) -> float:
        """How far the sum of its squares is above the expected one."""
        return float(self.squares.sum() - self.squares.size * self.size * redundancy)


def _name(batch: Batch) -> str:
    origin = batch.group.key.origin
    return origin.tag if origin else batch.form.residual.name


def _close_loops(batches: list[Batch]) -> bool:
    """Whether they join poses to each other, and are more than a tree needs."""
    poses = [family for family, _ in batches[0].variables if family.space.manifold]
    count = sum(batch.count for batch in batches)
    return any(poses.count(family) > 1 and count >= family.count for family in poses)


def _kinds(problem: Problem, values: Floats, threads: int) -> Iterator[_Kind]:
    found: defaultdict[tuple[str, int], list[Batch]] = defaultdict(list)
    for batch in problem.batches:
        found[_name(batch), batch.form.residual.size].append(batch)
    for (name, size), batches in found.items():
        costs = np.concatenate([batch.evaluate(values, "cost", threads)[:, 0] for batch in batches])
        yield _Kind(name, size, 2 * costs, _close_loops(batches))


def _describe(kind: _Kind, redundancy: float) -> tuple[str, bool]:
    """A sentence on how a kind misfits, and whether a few outliers explain that.

    `redundancy` is the share of its noise that a fit leaves in a residual. A fit also spreads gross
    errors over their neighbours, so outliers are measured against the median factor.
    """
    name = kind.name
    size = kind.size
    squares = kind.squares
    count = len(squares)
    median = np.partition(squares, (count - 1) // 2)[(count - 1) // 2]
    variance = max(median / upper_quantile(size, 0.0), 1.0)
    stands_out = squares > variance * upper_quantile(size, 4.0)
    if 2 * squares[stands_out].sum() > kind.excess(redundancy):
        some = np.count_nonzero(stands_out)
        verb = "stands" if some == 1 else "stand"
        return f"{some:,} of the {count:,} {name} factors {verb} out from the rest", True
    finding = f"the {count:,} {name} factors misfit as a whole"
    if count == 1:
        finding = f"the {name} factor misfits"
    # A fit absorbs a part of the errors, and of some kinds so much that the ratio tells nothing.
    if (ratio := np.sqrt(squares.mean() / size)) > 1:
        finding += f", with residuals of {ratio:,.3g} times the stated noise"
    return finding, False


def _mistakes(problem: Problem, guess: Floats) -> Iterator[str]:
    for batch in problem.batches:
        if find := MISTAKES.get(batch.form.residual.kind):
            yield from find(batch, guess)


def explain_misfit(
    problem: Problem, values: Floats, guess: Floats, freedom: float, for_outliers: str, threads: int
) -> str:
    """Explain residuals that are too large. `for_outliers` is the advice if only a few are."""
    redundancy = min(freedom / problem.residual_count, 1.0)
    kinds = _kinds(problem, values, threads)
    worst, *others = sorted(kinds, key=lambda kind: -kind.excess(redundancy))
    least = _LEAST_SHARE * worst.excess(redundancy)
    named = [worst, *(kind for kind in others if kind.excess(redundancy) >= least)][:_MOST_NAMED]
    findings, are_few = zip(*(_describe(kind, redundancy) for kind in named), strict=True)
    if mistakes := dict.fromkeys(_mistakes(problem, guess)):
        advice = "; ".join(mistakes)
    elif any(are_few):
        advice = for_outliers
    elif any(kind.closes_loops for kind in named):
        # Their residuals look alike in both cases, since a loop shares its error among its factors.
        advice = f"the noise is understated, or some loop closures bend the map; {for_outliers}"
    else:
        advice = "is the noise understated, or is a unit, a frame or the model wrong?"
    return f"{', and '.join(findings)}; {advice}"
