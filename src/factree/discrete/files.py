"""The public functions that read and write discrete models, evidence, queries and results."""

import importlib
import os
import pathlib
from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

from factree.choices import DiscreteFormat
from factree.discrete import evidence as findings
from factree.discrete.bayes_net import BayesNet
from factree.discrete.domain import Selection
from factree.discrete.evidence import Evidence
from factree.discrete.factor_graph import FactorGraph
from factree.discrete.model import Model
from factree.discrete.results import Beliefs, Explanation, Posterior
from factree.errors import FormatError, InvalidValueError
from factree.io.discrete import bif, uai, uai_results
from factree.io.discrete.formats import BY_SUFFIX, Dialect, Options, Task, format_of, task_of
from factree.io.discrete.uai_results import Result as Result
from factree.io.streams import replacing

_FileName: TypeAlias = str | os.PathLike[str]


def _format(path: pathlib.Path, given: str | None) -> str:
    known = get_args(DiscreteFormat)
    if given is not None and given not in known:
        raise InvalidValueError(f"format must be one of {', '.join(known)}, not {given!r}.")
    if (found := given or format_of(path)) is None:
        raise FormatError(
            f"{path}: its name does not say what it holds. End it in {', '.join(BY_SUFFIX)}, "
            "or pass format= (--format)."
        )
    return found


def _check_dialect(dialect: str | None) -> None:
    if dialect is not None and dialect not in (known := get_args(Dialect)):
        raise InvalidValueError(f"dialect must be one of {', '.join(known)}, not {dialect!r}.")


def read(
    path: _FileName,
    *,
    format: DiscreteFormat | None = None,
    normalize: bool = False,
    dialect: Dialect | None = None,
) -> BayesNet | FactorGraph:
    """A model from a plain or compressed file. UAI and alist files give a FactorGraph.

    `normalize` rescales a Bayes net's rows however far they are from summing to 1. `dialect` says
    in whose order a UAI or XDSL file has its tables, where the file does not show that.
    """
    _check_dialect(dialect)
    path = pathlib.Path(path)
    reader = importlib.import_module(f"factree.io.discrete.{_format(path, format)}")
    model: BayesNet | FactorGraph = reader.read(path, Options(normalize, dialect))
    return model


def read_evidence(path: _FileName) -> dict[int, int]:
    """The evidence in a UAI `.evid` file: states by position, for variables by number."""
    return uai.read_evidence(pathlib.Path(path))


def read_query(path: _FileName) -> list[int]:
    """The numbers of the variables in a UAI `.query` file, for `most_probable(variables=...)`."""
    return uai_results.read_query(pathlib.Path(path))


def read_result(path: _FileName) -> Result:
    """The last solution in a UAI result file, of the task PR, MAR, MPE (or MAP) or MMAP."""
    return uai_results.read_result(pathlib.Path(path))


def _write_lines(path: pathlib.Path, lines: Iterable[str]) -> None:
    with replacing(path) as stream:
        stream.writelines(f"{line}\n".encode() for line in lines)


def write(
    path: _FileName,
    model: Model,
    *,
    format: Literal["bif", "uai"] | None = None,
    dialect: Dialect = "standard",
) -> None:
    """Save a Bayes net as BIF, or any model as UAI, which keeps no names. All digits are kept.

    aGrUM and pgmpy misread standard UAI, so `dialect` writes it for one of them.
    """
    _check_dialect(dialect)
    path = pathlib.Path(path)
    chosen = _format(path, format)
    if not isinstance(model, Model) or not model.variables:
        raise InvalidValueError(f"Only a discrete model with variables is written, not {model!r}.")
    if chosen == "uai":
        _write_lines(path, uai.lines(model, dialect))
    elif chosen == "bif" and isinstance(model, BayesNet):
        _write_lines(path, bif.lines(model))
    else:
        raise FormatError(
            f"{path}: a Bayes net is written as .bif or .uai, a factor graph as .uai."
        )


def write_evidence(path: _FileName, model: Model, evidence: Evidence) -> None:
    """Save observed states as a UAI `.evid` file."""
    known = findings.parse(model._domain, evidence)
    if known.likelihoods:
        raise FormatError(f"{path}: an evidence file holds states, not likelihoods.")
    _write_lines(pathlib.Path(path), uai.evidence_lines(known.states.tolist()))


def write_query(path: _FileName, model: Model, variables: Selection) -> None:
    """Save the variables of a marginal MAP query as a UAI `.query` file."""
    numbers = list(dict.fromkeys(model._domain.select(variables)))
    _write_lines(pathlib.Path(path), uai_results.query_lines(numbers))


def write_result(
    path: _FileName,
    model: Model,
    answer: Posterior | Beliefs | Explanation,
    *,
    task: Task | None = None,
) -> None:
    """Save what a query returned as a UAI result file.

    The task is by default the end of the name, as in "grid.uai.PR", or else MAR, MPE or MMAP.
    """
    path = pathlib.Path(path)
    result = uai_results.result_of(model, answer, task or task_of(path))
    _write_lines(path, uai_results.result_lines(result))
