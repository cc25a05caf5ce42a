"""Why a graph has no unique optimum: which variables can move, how, and what would stop them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Family, Problem
from factree.core.table import FIXED
from factree.core.variables import Keys
from factree.errors import UnderconstrainedError
from factree.marginals.gauge_motions import FreeMotions
from factree.marginals.rank import RankAnalysis
from factree.nonlinear.components import Pieces
from factree.nonlinear.sparse_solver import analyze_problem
from factree.runtime.arrays import Floats, Mask

Cause: TypeAlias = Literal["gauge freedom", "disconnected piece", "under-observed", "bad scaling"]

_MOST_FINDINGS_SHOWN = 5
_NOTICEABLE = 1e-6  # of the largest entry of a null vector, each weighted by its column's length


@dataclass(frozen=True)
class Finding:
    cause: Cause
    variables: list[Keys]
    """One entry for each family."""
    count: int
    """The number of independent free directions."""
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


def _only(family: Family, steps: Floats) -> Callable[[Family], Floats]:
    return lambda own: steps if own is family else np.zeros((len(steps), own.count, own.space.dim))


class _Diagnosis:
    """Divides the null space among its causes, and puts each into words."""

    def __init__(self, problem: Problem, values: Floats, threads: int) -> None:
        self._problem = problem
        self._values = values
        self._rank = RankAnalysis(problem, values, analyze_problem(problem, threads))
        self._owners = self._rank.system.state.owners()  # the variable of each unknown
        self._pieces = Pieces(problem).of_variables
        self._single_counts = np.zeros(len(problem.flags), np.intp)  # directions free on their own

    def _finding(
        self,
        cause: Cause,
        chosen: Mask,
        *,
        count: int,
        what: str,
        cure: str,
        steps: Callable[[Family], Floats],
    ) -> Finding:
        """`steps(family)` has shape (directions, the family's variables, dim)."""
        problem = self._problem

        def directions(keys: Keys) -> Floats:
            family, rows = problem.locate(keys)
            own = steps(family)[:, rows] * chosen[family.variables][rows, np.newaxis]
            return own.reshape(len(own), *keys.ids.shape, family.space.dim)

        keys = [family.keys(chosen[family.variables]) for family in self._families_in(chosen)]
        description = f"{problem.name_variables(chosen)} {what}"
        return Finding(cause, keys, count, description, cure, directions)

    def _families_in(self, chosen: Mask) -> list[Family]:
        return [f for f in self._problem.families.values() if chosen[f.variables].any()]

    def _within(self, family: Family, is_chosen: Mask) -> Mask:
        """A mask of all variables, from one of a family's."""
        chosen = np.zeros(len(self._problem.flags), np.bool_)
        chosen[family.variables] = is_chosen
        return chosen

    def _from_null_vectors(
        self, cause: Cause, vectors: Floats, *, count: int, what: str, cure: str
    ) -> Finding:
        """A finding on the variables that these vectors move."""
        system = self._rank.system
        sizes = abs(vectors) * np.sqrt(system.cholesky.diagonal() + 1e-300)
        is_moved = (sizes > _NOTICEABLE * sizes.max(axis=1, keepdims=True)).any(axis=0)
        chosen = np.zeros(len(self._problem.flags), np.bool_)
        chosen[self._owners[is_moved]] = True
        firsts = system.first_unknown

        def steps(family: Family) -> Floats:
            unknowns = firsts[family.variables, np.newaxis] + np.arange(family.space.dim)
            return vectors.take(unknowns, axis=1, mode="clip")

        return self._finding(cause, chosen, count=count, what=what, cure=cure, steps=steps)

    def _single_variables(self) -> Iterator[Finding]:
        for family in self._problem.families.values():
            counts, steps = self._rank.single_variable_null_spaces(family)
            self._single_counts[family.variables] = counts
            if count := int(counts.sum()):
                first = int(counts.nonzero()[0][0])
                along = f"along {(steps[0, first].round(3) + 0.0).tolist()}"
                if np.count_nonzero(counts) > 1:
                    along = f"as {family.keys(first)} can {along}"
                missing = _counted(count, "direction")
                yield self._finding(
                    "under-observed",
                    self._within(family, counts > 0),
                    count=count,
                    what=f"can move alone, {along}: the factors leave {missing} unmeasured.",
                    cure="Add measurements from elsewhere or a prior, or fix those components.",
                    steps=_only(family, steps),
                )

    def _gauge_freedom(self, piece: int, motions: FreeMotions, most: int) -> Finding | None:
        counts, combinations = motions.of(piece)
        if not counts:
            return None
        chosen = self._pieces == piece
        family = max(self._families_in(chosen), key=lambda candidate: candidate.space.dim)
        anchor = family.keys(chosen[family.variables])[0]
        kinds = ", ".join(_counted(count, kind) for kind, count in counts.items())
        if is_adrift := "translation" in counts:
            why = "no prior or fixed variable anchors them"
            cure = f"Call graph.fix({anchor}) or add a prior."
        else:
            why = "what anchors them leaves that free"
            cure = "Fix more components, or add a prior that measures it."
        if "scale" in counts:
            cure += " For cameras and points, ft.fix_gauge(graph) holds the scale too."
        cause: Cause = "gauge freedom"
        if is_adrift and self._pieces.max() > 0:
            cause = "disconnected piece"
            why = f"no factor joins them to the rest, and {why}"
            cure = f"Add a factor that joins them, call graph.fix({anchor}), or add a prior."
        finding = self._finding(
            cause,
            chosen,
            count=min(combinations.shape[1], most),
            what=f"can move together ({kinds}): {why}.",
            cure=cure,
            steps=lambda own: (motions.steps[own] @ combinations).transpose(2, 0, 1),
        )
        return replace(finding, is_adrift=is_adrift)

    def _joint_freedom(self, free: NDArray[np.intp], count: int) -> Finding:
        """What neither single variables nor the gauge explain, of one piece's free unknowns."""
        is_single = self._single_counts[self._owners] > 0
        vectors = self._rank.null_vectors(free[np.argsort(is_single[free], kind="stable")])
        # The sparsest vectors name the fewest variables, which makes the clearest message.
        is_nonzero = abs(vectors) > 1e-9
        is_joint = is_nonzero[:, ~is_single].any(axis=1)
        sizes = np.where(is_joint, is_nonzero.sum(axis=1), np.inf)
        return self._from_null_vectors(
            "under-observed",
            vectors[np.argsort(sizes)[:count]],
            count=count,
            what=f"can move together in {_counted(count, 'direction')} that no factor measures.",
            cure="Add measurements that tie them to the rest or a prior, or fix some of them.",
        )

    def _bad_scaling(self, vectors: Floats, count: int) -> Finding:
        return self._from_null_vectors(
            "bad scaling",
            vectors,
            count=count,
            what=(
                f"can move in {_counted(count, 'direction')} whose measurements are over 1e11 "
                "times weaker than others on them, and so are lost in rounding."
            ),
            cure="Check the units of the noise, and use graph.fix in place of a tiny sigma.",
        )

    def findings(self, *, joint_only: bool = False) -> Iterator[Finding]:
        """The geometry explains the directions that stay free once all weights are equal."""
        rank = self._rank
        free_as_weighted = rank.free_unknowns()
        if len(free_as_weighted) == 0:
            return
        weighted_vectors = rank.null_vectors(free_as_weighted)
        rank.normalize_rows()
        free = rank.free_unknowns()
        singles = list(self._single_variables())
        if not joint_only:
            yield from singles
        free_pieces = self._pieces[self._owners[free]]
        unexplained = np.bincount(free_pieces, minlength=self._pieces.max() + 1)
        estimated = rank.is_estimated
        np.subtract.at(unexplained, self._pieces[estimated], self._single_counts[estimated])
        motions = FreeMotions(self._problem, self._values, rank.jacobians, self._pieces)
        for piece in np.flatnonzero(unexplained > 0).tolist():
            count = int(unexplained[piece])
            if gauge := self._gauge_freedom(piece, motions, count):
                count -= gauge.count
                yield gauge
            if count > 0:
                yield self._joint_freedom(free[free_pieces == piece], count)
        if (count := len(free_as_weighted) - len(free)) > 0:
            is_lost = ~np.isin(free_as_weighted[: len(weighted_vectors)], free)
            vectors = weighted_vectors[is_lost] if is_lost.any() else weighted_vectors
            yield self._bad_scaling(vectors, count)

    def unused_variables(self) -> Iterator[Finding]:
        is_unused = ~self._rank.is_estimated & (self._problem.flags & FIXED == 0)
        for family in self._families_in(is_unused):
            chosen = self._within(family, is_unused[family.variables])
            dim = family.space.dim
            steps = np.broadcast_to(np.eye(dim)[:, np.newaxis], (dim, family.count, dim))
            yield self._finding(
                "under-observed",
                chosen,
                count=int(chosen.sum()) * dim,
                what="is in no factor.",
                cure="Add a measurement of it, or fix it.",
                steps=_only(family, steps),
            )


def diagnose(
    problem: Problem, values: Floats, threads: int, *, joint_only: bool = False
) -> list[Finding]:
    """`joint_only` leaves out the directions in which a variable can move on its own."""
    diagnosis = _Diagnosis(problem, values, threads)
    findings = list(diagnosis.findings(joint_only=joint_only))
    return findings if joint_only else [*findings, *diagnosis.unused_variables()]


def findings_among_factors(problem: Problem, values: Floats, threads: int) -> list[Finding]:
    """The findings on the variables that have a factor."""
    return list(_Diagnosis(problem, values, threads).findings())


def require_determined(problem: Problem, values: Floats, threads: int) -> None:
    """Raise the diagnosis, unless every variable that has a factor is determined."""
    if findings := findings_among_factors(problem, values, threads):
        raise refusal(findings)


def refusal(findings: list[Finding]) -> UnderconstrainedError:
    lines = [str(finding) for finding in findings[:_MOST_FINDINGS_SHOWN]]
    if more := len(findings) - len(lines):
        lines.append(f"ft.diagnose lists {more:,} more.")
    return UnderconstrainedError("\n".join(lines), findings)
