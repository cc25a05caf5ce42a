"""Why a graph has no unique optimum: which variables can move, how, and what would stop them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Family, Problem
from factree.core.table import FIXED
from factree.core.variables import Keys
from factree.errors import UnderconstrainedError
from factree.linear.records import run_records
from factree.marginals.gauge_motions import KINDS, FreeMotions, column_blocks
from factree.nonlinear.components import Pieces
from factree.nonlinear.null_space import ROUNDED_COLUMN, factorize_carefully, free_direction
from factree.nonlinear.sparse_system import Analysis, SparseSystem, analyze_problem
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats, Mask

Cause: TypeAlias = Literal["gauge freedom", "disconnected piece", "under-observed", "bad scaling"]

_MOST_FINDINGS_SHOWN = 5
_MOST_DIRECTIONS_TRACED = 40


@dataclass(frozen=True)
class Finding:
    cause: Cause
    variables: list[Keys]
    """One entry for each family."""
    count: int
    """Of independent free directions."""
    description: str
    cure: str
    _directions: Callable[[Keys], Floats] = field(repr=False, compare=False)
    is_adrift: bool = False
    """Whether nothing says where the variables are, as opposed to how they are turned."""

    def directions(self, keys: Keys) -> Floats:
        """Shape (directions, ..., dim): steps of these variables that cost nothing.

        Variables that are each free on their own share an entry, and one that has fewer free
        directions than others has zeros there.
        """
        return self._directions(keys)

    def __str__(self) -> str:
        return f"{self.description} {self.cure}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class _Examination:
    def __init__(self, problem: Problem, values: Floats, analysis: Analysis) -> None:
        self.problem = problem
        self.values = values
        self.system = system = SparseSystem(problem, analysis, values, Stopwatch(""), None, "qr")
        if not np.isfinite(system.linearize()):
            raise system.explain_failure()
        self.owner = system.owners()
        self.moves = system.first_unknown != NONE
        self.parts = Pieces(problem).of_variables
        records = system.cholesky.records
        self.jacobians = [
            run_records(records.shapes, records.values, run).reshape(
                batch.count, batch.form.residual.size, -1
            )[..., :-1]
            for run, batch in enumerate(problem.batches)
        ]

    def finding(
        self,
        cause: Cause,
        chosen: Mask,
        count: int,
        what: str,
        cure: str,
        steps: Callable[[Family], Floats],
    ) -> Finding:
        """`steps(family)` has shape (directions, the family's variables, dim)."""
        problem = self.problem

        def directions(keys: Keys) -> Floats:
            family, rows = problem.locate(keys)
            own = steps(family)[:, rows] * chosen[family.variables][rows, np.newaxis]
            return own.reshape(len(own), *keys.ids.shape, family.space.dim)

        families = [f for f in problem.families.values() if chosen[f.variables].any()]
        keys = [family.keys(chosen[family.variables]) for family in families]
        return Finding(
            cause, keys, count, f"{problem.name_variables(chosen)} {what}", cure, directions
        )

    def null_vectors(self, unknowns: NDArray[np.intp]) -> Floats:
        """For each unknown that had to be held, the free direction that moves no other such."""
        vectors = []
        for unknown in unknowns[:_MOST_DIRECTIONS_TRACED].tolist():
            unit = np.zeros(self.system.unknown_count)
            unit[unknown] = 1
            vectors.append(free_direction(self.system, unit))
        return np.array(vectors)

    def traced(self, cause: Cause, vectors: Floats, count: int, what: str, cure: str) -> Finding:
        sizes = abs(vectors) * np.sqrt(self.system.cholesky.diagonal() + 1e-300)
        chosen = np.zeros(len(self.moves), np.bool_)
        chosen[self.owner[(sizes > 1e-6 * sizes.max(axis=1, keepdims=True)).any(axis=0)]] = True
        firsts = self.system.first_unknown

        def steps(family: Family) -> Floats:
            return vectors.take(
                firsts[family.variables, np.newaxis] + np.arange(family.space.dim), 1, mode="clip"
            )

        return self.finding(cause, chosen, count, what, cure, steps)

    def level_rows(self) -> None:
        """Give every measurement the same weight, so that only the geometry decides the rank."""
        for jacobian in self.jacobians:
            lengths = np.linalg.norm(jacobian, axis=2, keepdims=True)
            is_real = lengths > 1e-13 * lengths.max(axis=1, keepdims=True)
            jacobian *= is_real / np.where(is_real, lengths, 1.0)

    def own_freedom(self, family: Family) -> tuple[NDArray[Any], Floats]:
        """How many directions each variable has that no factor sees even with the others held."""
        dim = family.space.dim
        blocks = np.zeros((family.count, dim, dim))
        for batch, jacobian in zip(self.problem.batches, self.jacobians, strict=True):
            for own, rows, part in column_blocks(batch, jacobian):
                if own is family:
                    np.add.at(blocks, rows, part.mT @ part)
        diagonal = blocks.diagonal(axis1=1, axis2=2)
        is_seen = diagonal > ROUNDED_COLUMN * diagonal.max(axis=1, keepdims=True)
        scale = np.where(is_seen, 1 / np.sqrt(np.where(is_seen, diagonal, 1.0)), 1.0)
        held = np.zeros((family.count, dim), np.bool_) if family.held is None else family.held
        weights = (scale * (is_seen & ~held))[..., np.newaxis]
        sizes, axes = np.linalg.eigh(
            blocks * weights * weights.mT + held[..., np.newaxis] * np.eye(dim)
        )
        is_free = (sizes < 1e-14) & self.moves[family.variables, np.newaxis]
        steps = scale[..., np.newaxis] * axes
        steps *= is_free[:, np.newaxis] / np.linalg.norm(steps, axis=1, keepdims=True)
        counts = is_free.sum(axis=1)
        return counts, steps[..., : counts.max(initial=0)].transpose(2, 0, 1)

    def under_observed(self, explained: NDArray[Any]) -> Iterator[Finding]:
        for family in self.problem.families.values():
            counts, steps = self.own_freedom(family)
            if counts.any():
                explained[family.variables] = counts
                chosen = np.zeros(len(self.moves), np.bool_)
                first = int(counts.nonzero()[0][0])
                chosen[family.variables] = counts > 0
                along = f"along {(steps[0, first].round(3) + 0.0).tolist()}"
                if np.count_nonzero(counts) > 1:
                    along = f"as {family.keys(first)} can {along}"
                missing = _counted(int(counts.sum()), "direction")
                what = f"can move alone, {along}: the factors leave {missing} unmeasured."
                cure = "Add measurements from elsewhere or a prior, or fix those components."
                yield self.finding(
                    "under-observed", chosen, int(counts.sum()), what, cure, _only(family, steps)
                )

    def floating(self, part: int, motions: FreeMotions, most: int) -> Finding | None:
        counts, combinations = motions.of(part)
        if not counts:
            return None
        chosen = self.parts == part
        families = [f for f in self.problem.families.values() if chosen[f.variables].any()]
        family = max(families, key=lambda candidate: candidate.space.dim)
        anchor = family.keys(chosen[family.variables])[0]
        kinds = ", ".join(_counted(count, kind) for kind, count in counts.items())
        is_adrift = len(counts) == len(KINDS) or "translation" in counts
        if is_adrift:
            why = "no prior or fixed variable anchors them"
            cure = f"Call graph.fix({anchor}) or add a prior."
        else:
            why = "what anchors them leaves that free"
            cure = "Fix more components, or add a prior that measures it."
        if "scale" in counts:
            cure += " For cameras and points, ft.fix_gauge(graph) holds the scale too."
        cause: Cause = "gauge freedom"
        if self.parts.max() > 0 and "translation" in counts:
            cause = "disconnected piece"
            why = f"no factor joins them to the rest, and {why}"
            cure = f"Add a factor that joins them, call graph.fix({anchor}), or add a prior."
        count = min(combinations.shape[1], most)
        finding = self.finding(
            cause,
            chosen,
            count,
            f"can move together ({kinds}): {why}.",
            cure,
            lambda own: (motions.steps[own] @ combinations).transpose(2, 0, 1),
        )
        return replace(finding, is_adrift=is_adrift)

    def findings(self, *, joint_only: bool = False) -> Iterator[Finding]:
        system = self.system
        factorize_carefully(system)
        free_as_weighted = system.free_unknowns()
        if len(free_as_weighted) == 0:
            return
        weighted_vectors = self.null_vectors(free_as_weighted)
        self.level_rows()
        factorize_carefully(system)
        free = system.free_unknowns()
        own_counts = np.zeros(len(self.moves), np.intp)
        alone = list(self.under_observed(own_counts))
        yield from () if joint_only else alone
        left = np.bincount(self.parts[self.owner[free]], minlength=self.parts.max() + 1)
        np.subtract.at(left, self.parts[self.moves], own_counts[self.moves])
        motions = FreeMotions(self.problem, self.values, self.jacobians, self.parts)
        for part in np.flatnonzero(left > 0).tolist():
            if floating := self.floating(part, motions, int(left[part])):
                left[part] -= floating.count
                yield floating
            if left[part] > 0:
                owners = self.owner[free]
                here = free[self.parts[owners] == part]
                vectors = self.null_vectors(
                    here[np.argsort(own_counts[self.owner[here]] > 0, kind="stable")]
                )
                is_shared = (
                    abs(vectors[:, own_counts[self.owner] == 0]).max(axis=1, initial=0) > 1e-9
                )
                reach = np.where(is_shared, (abs(vectors) > 1e-9).sum(axis=1), np.inf)
                missing = _counted(int(left[part]), "direction")
                what = f"can move together in {missing} that no factor measures."
                cure = "Add measurements that tie them to the rest or a prior, or fix some of them."
                yield self.traced(
                    "under-observed",
                    vectors[np.argsort(reach)[: left[part]]],
                    int(left[part]),
                    what,
                    cure,
                )
        if (lost := len(free_as_weighted) - len(free)) > 0:
            is_new = ~np.isin(free_as_weighted[: len(weighted_vectors)], free)
            what = (
                f"can move in {_counted(lost, 'direction')} whose measurements are over 1e11 times "
                "weaker than others on them, and so are lost in rounding."
            )
            cure = "Check the units of the noise, and use graph.fix in place of a tiny sigma."
            yield self.traced(
                "bad scaling",
                weighted_vectors[is_new if is_new.any() else slice(None)],
                lost,
                what,
                cure,
            )

    def unused(self) -> Iterator[Finding]:
        problem = self.problem
        for family in problem.families.values():
            chosen = np.zeros(len(self.moves), np.bool_)
            dim = family.space.dim
            chosen[family.variables] = (~self.moves & (problem.flags & FIXED == 0))[
                family.variables
            ]
            if count := int(chosen.sum()):
                steps = np.broadcast_to(np.eye(dim)[:, np.newaxis], (dim, family.count, dim))
                what = "is in no factor."
                cure = "Add a measurement of it, or fix it."
                yield self.finding(
                    "under-observed", chosen, count * dim, what, cure, _only(family, steps)
                )


def _only(family: Family, steps: Floats) -> Callable[[Family], Floats]:
    return lambda own: steps if own is family else np.zeros((len(steps), own.count, own.space.dim))


def free_direction_count(problem: Problem, values: Floats, analysis: Analysis) -> int:
    system = _Examination(problem, values, analysis).system
    factorize_carefully(system)
    return len(system.free_unknowns())


def diagnose(
    problem: Problem, values: Floats, threads: int, *, joint_only: bool = False
) -> list[Finding]:
    """`joint_only` leaves out what variables can do alone."""
    examination = _Examination(problem, values, analyze_problem(problem, threads))
    findings = list(examination.findings(joint_only=joint_only))
    return findings if joint_only else [*findings, *examination.unused()]


def findings_among_factors(problem: Problem, values: Floats, threads: int) -> list[Finding]:
    """On the variables that have a factor."""
    return list(_Examination(problem, values, analyze_problem(problem, threads)).findings())


def require_determined(problem: Problem, values: Floats, threads: int) -> None:
    """Raise the diagnosis, unless every variable that has a factor is determined."""
    if findings := findings_among_factors(problem, values, threads):
        raise refusal(findings)


def refusal(findings: list[Finding]) -> UnderconstrainedError:
    lines = [str(finding) for finding in findings[:_MOST_FINDINGS_SHOWN]]
    if more := len(findings) - len(lines):
        lines.append(f"ft.diagnose lists {more:,} more.")
    return UnderconstrainedError("\n".join(lines), findings)
