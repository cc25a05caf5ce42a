"""What `factree inspect` finds in a graph, as plain data and as text."""

import contextlib
from typing import Any, cast

import numpy as np

import factree as ft
from factree.batch.measurements import measurements
from factree.certificate.certify import quick_certificate
from factree.core.graph import counts
from factree.core.problem import Problem
from factree.core.table import HAS_VALUE
from factree.nonlinear.chi_square import worst_factors
from factree.symbolic.forest import connected_parts
from factree.symbolic.graph import adjacency
from factree.symbolic.orderings import available_methods

_MOST_PARTS_LISTED = 10
_EXACT_DEGREES_UP_TO = 2e10  # operations; past that, true degrees take minutes to keep
_COLUMNS = {"new edges": 14, "entries of R": 16, "operations": 20, "largest clique": 16}


def _structure(problem: Problem) -> dict[str, Any]:
    factors = problem.incidence()
    count = len(problem.flags)
    degrees = np.diff(adjacency(factors, count).start)
    parts = connected_parts(factors, count)
    fixed = problem.pinned()
    with_prior = np.zeros(count, np.bool_)
    with_prior[factors.items[factors.start[:-1][np.diff(factors.start) == 1]]] = True
    sizes = np.bincount(parts)
    return {
        "component_count": len(sizes),
        "components": [
            {
                "size": int(sizes[part]),
                "variables": problem.name_variables(inside := parts == part),
                "fixed": problem.name_variables(inside & fixed),
                "priors": problem.name_variables(inside & with_prior),
            }
            for part in np.argsort(-sizes, kind="stable")[:_MOST_PARTS_LISTED].tolist()
        ],
        "degrees": {
            name: {
                "least": int(own.min()),
                "median": float(np.median(own)),
                "most": int(own.max()),
                "most_at": str(family.keys(own.argmax())),
            }
            for name, family in problem.families.items()
            if len(own := degrees[family.variables])
        },
    }


def _orderings(graph: ft.Graph) -> dict[str, dict[str, int] | None]:
    """None stands for one that is too costly even to count."""
    costs: dict[str, dict[str, int] | None] = dict.fromkeys(available_methods())
    is_heavy = ft.ordering_cost(graph).operations > _EXACT_DEGREES_UP_TO
    for method in costs:
        if not (is_heavy and "minimum-degree" in method):
            with contextlib.suppress(ft.LimitError):
                costs[method] = ft.ordering_cost(graph, ft.Ordering(cast(Any, method)))._asdict()
    return costs


def _certificate(graph: ft.Graph, solution: ft.Solution) -> dict[str, Any] | None:
    if (proof := quick_certificate(graph, solution)) is None:
        return None
    names = "objective", "lower_bound", "is_global", "verdict"
    return {name: getattr(proof, name) for name in names}


def survey(graph: ft.Graph, worst: int, solve: bool) -> dict[str, Any]:
    variables, factors = counts(graph)
    if solve:
        solution = ft.solve(graph)
    else:
        has_all_values = (Problem.of(graph).flags & HAS_VALUE).all()
        solution = ft.solve(graph, max_iterations=0, initialize=not has_all_values)
    active, off_count = measurements(solution.problem, solution.values)
    return {
        "variables": variables,
        "factors": factors,
        "notes": graph.notes,
        **_structure(solution.problem),
        "orderings": _orderings(graph),
        "solved": solve,
        "cost": solution.cost,
        "converged": solution.converged,
        "chi_square": (fit := solution.chi_square())._asdict(),
        "advice": solution.advice_on(fit) if solve else "",
        "turned_off": off_count,
        "certificate": _certificate(graph, solution) if solve else None,
        "worst_factors": [
            {"factor": batch.describe(row), "chi_square": square}
            for square, batch, row in worst_factors(active.batches, solution.values, worst)
        ],
        "findings": [
            {
                "cause": found.cause,
                "directions": found.count,
                "description": found.description,
                "cure": found.cure,
            }
            for found in ft.diagnose(graph, solution)
        ],
    }


def as_text(report: dict[str, Any]) -> str:
    lines = [report["file"], *(f"  {note}" for note in report["notes"])]
    for title in ("variables", "factors"):
        lines.append(
            f"{title}: "
            + (", ".join(f"{n:,} {name}" for name, n in report[title].items()) or "none")
        )
    for name, degree in report["degrees"].items():
        lines.append(
            f"neighbours of a {name}: {degree['least']} to {degree['most']:,} "
            f"(at {degree['most_at']}), median {degree['median']:g}"
        )
    lines += "", f"components: {report['component_count']:,}"
    for part in report["components"]:
        anchors = [
            f"{how} {part[key]}"
            for how, key in (("fixed", "fixed"), ("priors on", "priors"))
            if part[key]
        ]
        lines.append(f"  {part['variables']}: {'; '.join(anchors) or 'no anchor'}")
    lines += (
        "",
        "ordering".ljust(24) + "".join(map(str.rjust, _COLUMNS, _COLUMNS.values())),
    )
    for method, cost in report["orderings"].items():
        cells = (
            map("{:>{},}".format, cost.values(), _COLUMNS.values())
            if cost
            else ["  too costly to count"]
        )
        lines.append(f"{method:<24}{''.join(cells)}")
    fit = report["chi_square"]
    where = (
        "the file's values"
        if not report["solved"]
        else "the optimum"
        if report["converged"]
        else "the last step (not converged)"
    )
    advice = report["advice"] and f": {report['advice']}"
    lines += (
        "",
        f"chi-square at {where}: {fit['statistic']:,.6g} on {fit['degrees_of_freedom']:,} "
        f"degrees of freedom, {fit['verdict']}{advice}",
    )
    if count := report["turned_off"]:
        lines.append(f"  without {count:,} factors that a null hypothesis or a switch turns off")
    lines += (
        f"  {entry['chi_square']:>12.5g}  {entry['factor']}" for entry in report["worst_factors"]
    )
    if proof := report["certificate"]:
        lines += "", f"under the chordal objective, {proof['verdict']}"
    lines += "", "diagnosis:" if report["findings"] else "diagnosis: every variable is determined"
    lines += (
        f"  {found['cause']}: {found['description']} {found['cure']}"
        for found in report["findings"]
    )
    return "\n".join(lines)
