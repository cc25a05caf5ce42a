"""`factree infer`"""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import click

import factree
from factree.choices import DiscreteFormat
from factree.cli.declare import Argument, Option
from factree.cli.options import NOT_CONVERGED, AsJson, Normalize, check_apart, check_place
from factree.errors import InvalidValueError
from factree.io.discrete.formats import TASK_NAMES, Dialect, Task, task_of

if TYPE_CHECKING:
    from factree.discrete import Beliefs, Explanation, Model, Posterior, Result

Findings = Annotated[
    list[str] | None,
    Option("--evidence", "-e", help="NAME=STATE, or likelihoods as NAME=0.9,0.2."),
]
EvidenceFile = Annotated[Path | None, Option(help="A UAI .evid file.")]


def _finding(model: "Model", names: set[str], text: str) -> tuple[str, str | list[float]]:
    """Names and states may hold "=" themselves, so the split is where a known name ends."""
    splits = [(text[:at].strip(), text[at + 1 :].strip()) for at, c in enumerate(text) if c == "="]
    if not splits:
        raise InvalidValueError(f"Evidence is written NAME=STATE, not {text!r}.")
    name, state = next((split for split in splits if split[0] in names), splits[0])
    if "," in state and state not in model.states(name):
        try:
            return name, [float(weight) for weight in state.split(",")]
        except ValueError:
            raise InvalidValueError(
                f"{text!r} is neither a state nor likelihoods. Give each finding its own -e."
            ) from None
    return name, state


def evidence_of(
    model: "Model", source: Path, findings: list[str], file: Path | None
) -> dict[str, Any]:
    """Notes in the model if an evidence file lies unused beside its `source`."""
    if file is None and (beside := Path(f"{source}.evid")).is_file():
        model.notes.append(f"{beside} was not applied. To apply it, pass --evidence-file.")
    names = model.variables
    known = set(names)
    pairs = [_finding(model, known, text) for text in findings]
    for variable, state in ({} if file is None else factree.discrete.read_evidence(file)).items():
        if variable >= len(names) or state >= len(model.states(variable)):
            raise InvalidValueError(
                f"{file}: the model has no variable {variable} with state {state}."
            )
        pairs.append((names[variable], model.states(variable)[state]))
    evidence: dict[str, Any] = {}
    for name, value in pairs:
        if evidence.setdefault(name, value) != value:
            raise InvalidValueError(f"{name!r} is given as both {evidence[name]!r} and {value!r}.")
    return evidence


def _query_of(model: "Model", names: list[str] | None, file: Path | None) -> list[str] | None:
    if file is None:
        return names or None
    numbers = factree.discrete.read_query(file)
    known = model.variables
    if max(numbers, default=0) >= len(known):
        raise InvalidValueError(f"{file}: the model has no variable {max(numbers)}.")
    return list(dict.fromkeys([*(names or ()), *(known[number] for number in numbers)]))


def _check_task(task: Task, most_probable: bool, has_query: bool, is_loopy: bool) -> None:
    if most_probable and task in ("PR", "MAR"):
        raise click.BadParameter(f"--most-probable gives no {task} result.")
    if task != "PR" and has_query != (task == "MMAP"):
        raise click.BadParameter("MMAP needs --query or --query-file. MAR and MPE take neither.")
    if is_loopy and task in ("PR", "MMAP"):
        raise click.BadParameter(f"{task} needs --method exact.")


def _difference(ours: "Result", theirs: "Result", file: Path) -> float:
    """In log evidence, in the probability that differs most, or as a count of states."""
    if ours.log_evidence is not None and theirs.log_evidence is not None:
        return abs(ours.log_evidence - theirs.log_evidence)
    if ours.marginals and theirs.marginals:
        if list(map(len, ours.marginals)) == list(map(len, theirs.marginals)):
            pairs = zip(ours.marginals, theirs.marginals, strict=True)
            return max(float(abs(own - other).max()) for own, other in pairs)
    elif ours.states is not None and ours.states.keys() == (theirs.states or {}).keys():
        return len(ours.states.items() - (theirs.states or {}).items())
    raise InvalidValueError(f"{file}: its variables or states are not those of this query.")


def _as_text(report: dict[str, Any]) -> str:
    rows = [("variable", "state", "")]
    if "most_probable" in report:
        rows += [(name, state, "") for name, state in report["most_probable"].items()]
    else:
        rows[0] = ("variable", "state", "probability")
        for name, shares in report["marginals"].items():
            for place, state in enumerate(report["states"][name]):
                rows.append(("" if place else name, state, f"{shares[place]:.6g}"))
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{name:<{first}}  {state:<{second}}  {share}".rstrip() for name, state, share in rows]
    if "log_evidence" in report:
        lines.append(f"\nlog evidence: {report['log_evidence']:.10g}")
    elif "log_probability" in report:
        lines.append(f"\nlog probability: {report['log_probability']:.10g}")
    else:
        kind = "exact on this tree" if report["exact"] else "approximate"
        lines.append(f"\nbelief propagation, {kind}: {report['iterations']} iterations")
    if "difference" in report:
        lines.append(f"difference from {report['compared_with']}: {report['difference']:.3g}")
    return "\n".join(lines)


def infer(
    file: Annotated[Path, Argument(help="A BIF, XMLBIF, Hugin, GeNIe, UAI or alist file.")],
    findings: Findings = None,
    evidence_file: EvidenceFile = None,
    query: Annotated[
        list[str] | None, Option("--query", "-q", help="Ask only about this variable.")
    ] = None,
    query_file: Annotated[
        Path | None, Option(help="A UAI .query file, whose variables are asked about.")
    ] = None,
    most_probable: Annotated[
        bool, Option("--most-probable", help="Print the best joint states instead.")
    ] = False,
    method: Annotated[
        Literal["exact", "loopy"], Option(help="Loopy belief propagation is approximate.")
    ] = "exact",
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A UAI result file: .PR, .MAR, .MPE or .MMAP."),
    ] = None,
    compare: Annotated[
        Path | None, Option(help="A UAI result file: solve its task, and compare.")
    ] = None,
    as_json: AsJson = False,
    memory_limit: Annotated[
        float | None, Option(min=0, help="In GiB, for exact. Default: half the memory.")
    ] = None,
    schedule: Annotated[
        Literal["auto", "sequential", "parallel"], Option(help="For loopy.")
    ] = "auto",
    damping: Annotated[float, Option(help="For loopy: the old message's share.")] = 0.0,
    max_iterations: Annotated[int, Option(min=1, help="For loopy.")] = 200,
    format: Annotated[DiscreteFormat | None, Option(help="Default: by the file's name.")] = None,
    dialect: Annotated[
        Dialect | None, Option(help="Whose order a UAI or XDSL file's tables are in.")
    ] = None,
    normalize: Normalize = False,
) -> None:
    """Print the posteriors of a discrete model. Exits with 3 if loopy does not converge."""
    import orjson

    from factree.io.discrete.uai_results import result_of

    tasks: list[Task] = []
    if output:
        if (task := task_of(output)) is None:
            raise click.BadParameter(f"End the name of --output in .{', .'.join(TASK_NAMES)}.")
        check_place(output)
        check_apart("--output", output, file, evidence_file, query_file, compare)
        tasks.append(task)
    if compare:
        reference = factree.discrete.read_result(compare)
        tasks.append(reference.task)
    most_probable |= "MPE" in tasks or "MMAP" in tasks
    has_query = bool(query or query_file)
    for task in tasks:
        _check_task(task, most_probable, has_query, method == "loopy")
    if most_probable and has_query and method == "loopy":
        raise click.BadParameter("--most-probable with --query needs --method exact.")
    model = factree.discrete.read(file, format=format, normalize=normalize, dialect=dialect)
    evidence = evidence_of(model, file, findings or [], evidence_file)
    notes = model.notes
    asked = _query_of(model, query, query_file)
    for note in notes:
        print(note, file=sys.stderr)
    states = {name: model.states(name) for name in (model.variables if asked is None else asked)}
    report: dict[str, Any] = {"file": str(file), "method": method, "evidence": evidence}
    report |= {"exact": True, "converged": True, "notes": notes}
    limit = None if memory_limit is None else memory_limit * 2**30
    answer: Beliefs | Explanation | Posterior
    if method == "loopy":
        answer = model.propagate(
            evidence,
            maximize=most_probable,
            schedule=schedule,
            damping=damping,
            max_iterations=max_iterations,
        )
        report |= {key: getattr(answer, key) for key in ("exact", "converged", "iterations")}
        if most_probable:
            best = {name: own[answer.marginals[name].argmax()] for name, own in states.items()}
            answer = factree.discrete.Explanation(best, math.nan)
    elif most_probable:
        answer = model.most_probable(evidence, variables=asked, memory_limit=limit)
        report["log_probability"] = answer.log_probability
    else:
        answer = model.infer(evidence, variables=asked, memory_limit=limit)
        report["log_evidence"] = answer.log_evidence
    if isinstance(answer, factree.discrete.Explanation):
        report["most_probable"] = answer.states
    else:
        marginals = {name: answer.marginals[name].tolist() for name in states}
        report |= {"states": states, "marginals": marginals}
    if compare:
        ours = result_of(model, answer, reference.task)
        report |= {
            "compared_with": str(compare),
            "difference": _difference(ours, reference, compare),
        }
    if output and report["converged"]:
        factree.discrete.write_result(output, model, answer)
    print(orjson.dumps(report).decode() if as_json else _as_text(report))
    if not report["converged"]:
        cure = "more --damping" if damping else "--damping 0.5"
        print(
            f"error: The messages did not converge in {max_iterations} iterations, so these "
            f"beliefs may be far off. Try {cure} or more --max-iterations.",
            file=sys.stderr,
        )
        raise click.exceptions.Exit(NOT_CONVERGED)
