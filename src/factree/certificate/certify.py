"""`certify`: whether a solution of a pose graph lies in the basin of the global optimum."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from factree.batch.solution import Solution, problem_at, require_solution
from factree.certificate.objective import Edges, edges_of
from factree.certificate.staircase import Proof, prove
from factree.core.graph import Graph, read_values
from factree.core.problem import Problem
from factree.core.table import HAS_VALUE
from factree.core.variables import Keys
from factree.errors import (
    InvalidValueError,
    MissingValueError,
    NoiseError,
    VariableTypeError,
    within_memory,
)
from factree.nonlinear.components import connect
from factree.runtime.arrays import Indices


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Certificate:
    """What `certify` proved. Its numbers are of the chordal objective, not of the graph's cost."""

    objective: float
    """Of the local minimum that the solution leads to."""
    best_objective: float
    """Of the best values found, which indexing with variables gives."""
    lower_bound: float
    """No values have a lower objective."""
    is_global: bool
    """Whether `objective` meets the lower bound."""
    is_tight: bool
    """Whether `best_objective` does."""
    verdict: str
    """All this in a sentence."""
    problem: Problem  # with the best values

    @property
    def gap(self) -> float:
        """The most by which the best values can miss the global optimum."""
        return self.best_objective - self.lower_bound

    def __getitem__(self, keys: Keys) -> Any:
        """The best values found for some variables."""
        problem = self.problem
        family, rows = problem.locate(keys, "certificate")
        values = family.rows_in(problem.values)
        return read_values(keys, rows, values, problem.flags[family.variables])

    def __repr__(self) -> str:
        return f"<Certificate: {self.verdict}>"


def _connected_graphs(problem: Problem, edges: Edges) -> Iterator[tuple[Indices, Edges]]:
    """Each one's variables, with its anchor first, and its edges between places in that list."""
    is_anchor = problem.pinned()
    for batch in problem.batches:
        if len(batch.variables) == 1:
            is_anchor[batch.members()[0]] = True
    pieces, count = connect(np.zeros_like(problem.flags), [[(0, edges.a), (0, edges.b)]])
    variables = np.lexsort((~is_anchor, pieces)).astype(np.int32)
    rows = np.argsort(pieces[edges.a], kind="stable")
    members_of = np.split(variables, pieces[variables].searchsorted(np.arange(count)))[1:]
    rows_of = np.split(rows, pieces[edges.a[rows]].searchsorted(np.arange(count)))[1:]
    places = np.empty_like(pieces)
    for piece, (members, own_rows) in enumerate(zip(members_of, rows_of, strict=True)):
        if is_anchor[members].sum() > 1:
            raise InvalidValueError(
                "A certificate is for relative measurements with at most one anchor, but "
                f"{problem.name_variables(is_anchor & (pieces == piece))} are fixed or have priors."
            )
        places[members] = np.arange(len(members))
        own = edges.take(own_rows)
        yield members, own._replace(a=places[own.a], b=places[own.b])


def _summary(proofs: list[Proof], problem: Problem) -> Certificate:
    objective = sum(proof.objective for proof in proofs)
    best = sum(proof.best_objective for proof in proofs)
    bound = sum(proof.lower_bound for proof in proofs)
    is_global = all(p.objective - p.lower_bound <= p.allowed_gap for p in proofs)
    is_tight = all(p.best_objective - p.lower_bound <= p.allowed_gap for p in proofs)
    if is_global:
        verdict = f"the solution is in the basin of the global optimum, {objective:.6g}"
    elif is_tight:
        verdict = f"the solution is in a local minimum, {objective:.6g}; the optimum is {best:.6g}"
    else:
        is_loose = all(proof.has_solved_relaxation for proof in proofs)
        cause = "the relaxation is not tight" if is_loose else "no certificate was found"
        verdict = (
            f"{cause}: the solution leads to {objective:.6g}, "
            f"and the optimum is between {bound:.6g} and {best:.6g}"
        )
    return Certificate(
        objective=objective,
        best_objective=best,
        lower_bound=bound,
        is_global=is_global,
        is_tight=is_tight,
        verdict=verdict,
        problem=problem,
    )


@within_memory("Certifying this solution")
def certify(graph: Graph, solution: Solution, *, staircase: bool = True) -> Certificate:
    """Prove that a solution of relative poses or rotations leads to the global optimum.

    The proof is about the chordal objective of SE-Sync, under which the solution is refined first.
    If it fails, the Riemannian staircase looks for better values, unless `staircase` is False.
    """
    if require_solution(solution).rank_count > 1:
        raise InvalidValueError("A certificate needs the whole graph, not the part of one rank.")
    problem = problem_at(graph, solution)
    edges = edges_of(problem)
    space = edges.space
    proofs = []
    for members, own in list(_connected_graphs(problem, edges)):
        if (is_unset := problem.flags[members] & HAS_VALUE == 0).any():
            raise MissingValueError(f"{problem.keys_of(members[is_unset])[0]} has no value.")
        numbers = problem.first_numbers[members, np.newaxis] + np.arange(space.size)
        poses = space.from_rows(problem.values[numbers])
        anchor = poses[0]
        start = anchor.inverse() @ poses
        proofs.append(prove(own, start, solution.threads, solution.analysis, may_climb=staircase))
        best = proofs[-1].best
        problem.values[numbers[1:]] = (anchor @ best[0].inverse() @ best[1:]).params
    return _summary(proofs, problem)


def quick_certificate(graph: Graph, solution: Solution) -> Certificate | None:
    """For a report: without the staircase, and None for a graph that `certify` does not take."""
    try:
        return certify(graph, solution, staircase=False)
    except (VariableTypeError, InvalidValueError, NoiseError):
        return None
