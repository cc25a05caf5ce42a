"""Discrete models: Bayes nets and factor graphs, exact inference and belief propagation."""

import importlib
import os
import pathlib
from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

from factree.choices import DiscreteFormat
from factree.errors import FormatError, InvalidValueError
from factree.io.discrete import bif, uai
from factree.io.discrete.formats import BY_SUFFIX, format_of
from factree.io.streams import replacing
from factree.tables import evidence as findings
from factree.tables.bayes_net import BayesNet, Path
from factree.tables.evidence import Evidence
from factree.tables.factor_graph import FactorGraph
from factree.tables.model import Model
from factree.tables.results import Beliefs, Explanation, Marginals, Messages, Posterior

__all__ = [
    "BayesNet",
    "Beliefs",
    "Explanation",
    "FactorGraph",
    "Marginals",
    "Messages",
    "Model",
    "Path",
    "Posterior",
    "read",
    "read_evidence",
    "write",
    "write_evidence",
]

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


def read(
    path: _FileName, *, format: DiscreteFormat | None = None, normalize: bool = False
) -> BayesNet | FactorGraph:
    """A model from a plain or compressed file. UAI and alist files give a FactorGraph.

    `normalize` rescales a Bayes net's rows however far they are from summing to 1.
    """
    path = pathlib.Path(path)
    reader = importlib.import_module(f"factree.io.discrete.{_format(path, format)}")
    model: BayesNet | FactorGraph = reader.read(path, normalize)
    return model


def read_evidence(path: _FileName) -> dict[int, int]:
    """The evidence in a UAI `.evid` file: states by position, for variables by number."""
    return uai.read_evidence(pathlib.Path(path))


def _write_lines(path: pathlib.Path, lines: Iterable[str]) -> None:
    with replacing(path) as stream:
        stream.writelines(f"{line}\n".encode() for line in lines)


def write(path: _FileName, model: Model, *, format: Literal["bif", "uai"] | None = None) -> None:
    """Save a Bayes net as BIF, or any model as UAI, which keeps no names. All digits are kept."""
    path = pathlib.Path(path)
    chosen = _format(path, format)
    if not isinstance(model, Model) or not model.variables:
        raise InvalidValueError(f"Only a discrete model with variables is written, not {model!r}.")
    if chosen == "uai":
        _write_lines(path, uai.lines(model))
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
