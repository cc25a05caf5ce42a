"""`factree infer`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import factree
from factree.choices import DiscreteFormat
from factree.cli.options import NOT_CONVERGED, AsJson, Normalize
from factree.errors import InvalidValueError

if TYPE_CHECKING:
    from factree.discrete import Model

Findings = Annotated[
    list[str] | None,
    typer.Option("--evidence", "-e", help="NAME=STATE, or likelihoods as NAME=0.9,0.2."),
]
EvidenceFile = Annotated[Path | None, typer.Option(help="A UAI .evid file.")]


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
    return "\n".join(lines)


def infer(
    file: Annotated[Path, typer.Argument(help="A BIF, XMLBIF, Hugin, GeNIe, UAI or alist file.")],
    findings: Findings = None,
    evidence_file: EvidenceFile = None,
    query: Annotated[
        list[str] | None, typer.Option("--query", "-q", help="Ask only about this variable.")
    ] = None,
    most_probable: Annotated[
        bool, typer.Option("--most-probable", help="Print the best joint states instead.")
    ] = False,
    method: Annotated[
        Literal["exact", "loopy"], typer.Option(help="Loopy belief propagation is approximate.")
    ] = "exact",
    as_json: AsJson = False,
    memory_limit: Annotated[
        float | None, typer.Option(min=0, help="In GiB, for exact. Default: half the memory.")
    ] = None,
    schedule: Annotated[
        Literal["auto", "sequential", "parallel"], typer.Option(help="For loopy.")
    ] = "auto",
    damping: Annotated[float, typer.Option(help="For loopy: the old message's share.")] = 0.0,
    max_iterations: Annotated[int, typer.Option(min=1, help="For loopy.")] = 200,
    format: Annotated[
        DiscreteFormat | None, typer.Option(help="Default: by the file's name.")
    ] = None,
    normalize: Normalize = False,
) -> None:
    """Print the posteriors of a discrete model. Exits with 3 if loopy does not converge."""
    import orjson

    if most_probable and query and method == "loopy":
        raise typer.BadParameter("--most-probable with --query needs --method exact.")
    model = factree.discrete.read(file, format=format, normalize=normalize)
    evidence, notes = evidence_of(model, file, findings or [], evidence_file), model.notes
    for note in notes:
        print(note, file=sys.stderr)
    states = {name: model.states(name) for name in query or model.variables}
    report: dict[str, Any] = {"file": str(file), "method": method, "evidence": evidence}
    report |= {"exact": True, "converged": True, "notes": notes}
    limit = None if memory_limit is None else memory_limit * 2**30
    if method == "loopy":
        beliefs = model.propagate(
            evidence,
            maximize=most_probable,
            schedule=schedule,
            damping=damping,
            max_iterations=max_iterations,
        )
        report |= {key: getattr(beliefs, key) for key in ("exact", "converged", "iterations")}
        marginals = beliefs.marginals
        if most_probable:
            best = {name: own[marginals[name].argmax()] for name, own in states.items()}
            report["most_probable"] = best
    elif most_probable:
        explanation = model.most_probable(evidence, variables=query or None, memory_limit=limit)
        report["most_probable"], report["log_probability"] = explanation
    else:
        posterior = model.infer(evidence, variables=query or None, memory_limit=limit)
        marginals, report["log_evidence"] = posterior.marginals, posterior.log_evidence
    if not most_probable:
        report |= {
            "states": states,
            "marginals": {name: marginals[name].tolist() for name in states},
        }
    print(orjson.dumps(report).decode() if as_json else _as_text(report))
    if not report["converged"]:
        print(
            f"error: The messages did not converge in {max_iterations} iterations, so these "
            "beliefs may be far off. Try --damping 0.5 or more --max-iterations.",
            file=sys.stderr,
        )
        raise typer.Exit(NOT_CONVERGED)
