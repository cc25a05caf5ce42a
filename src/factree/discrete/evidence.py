"""What is known about some variables: a state each, or a likelihood for each state."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from factree.discrete.domain import Domain
from factree.discrete.junction import FREE
from factree.discrete.storage import Batch, as_weights
from factree.errors import ImpossibleEvidenceError, InvalidValueError, ShapeError, VariableTypeError
from factree.geometry.checks import require_unmasked
from factree.runtime.arrays import Indices

Evidence: TypeAlias = Mapping[Any, Any] | None


class Findings(NamedTuple):
    states: Indices  # for every variable; FREE if it is not observed
    likelihoods: list[Batch]

    def variables(self) -> list[int]:
        soft = [batch.scopes.ravel() for batch in self.likelihoods]
        return list(np.concatenate([np.flatnonzero(self.states != FREE), *soft]).tolist())


def parse(domain: Domain, evidence: Evidence) -> Findings:
    states = np.empty(len(domain.names), np.int32)
    states.fill(FREE)
    if evidence is None:
        return Findings(states, [])
    if type(evidence) is not dict and not isinstance(evidence, Mapping):
        raise VariableTypeError("Evidence maps variables to states, as in {'rain': 'yes'}.")

    def observe(variable: int, value: object) -> None:
        if states[variable] != FREE:
            raise InvalidValueError(f"The evidence observes {domain.names[variable]!r} twice.")
        states[variable] = domain.state(variable, value)

    soft = defaultdict(list)
    for key, value in evidence.items():
        if key not in domain.families and (isinstance(value, str) or not hasattr(value, "__len__")):
            observe(domain.number(key), value)
            continue
        members = domain.families[key] if key in domain.families else np.array(domain.number(key))
        size = len(domain.states[members.flat[0]])
        given = value if isinstance(value, np.ndarray) else np.array(value, object)
        require_unmasked(value, f"The evidence on {key!r}", given.ndim)
        if given.shape == members.shape:
            for member, state in zip(members.ravel().tolist(), given.ravel().tolist(), strict=True):
                observe(member, state)
        elif given.shape == (*members.shape, size):
            weights = as_weights(value, f"The likelihood of {key!r}")
            soft[size].append((members.reshape(-1, 1), weights.reshape(-1, size)))
        else:
            raise ShapeError(
                f"The evidence on {key!r} has shape {given.shape}. Give a state, or a likelihood "
                f"for each state in shape {(*members.shape, size)}."
            )
    likelihoods = []
    for size, parts in soft.items():
        scopes, tables = map(np.concatenate, zip(*parts, strict=True))
        likelihoods.append(Batch(scopes.astype(np.int32), size * np.arange(len(scopes)), tables))
    return Findings(states, likelihoods)


def impossible(evidence: Evidence) -> ImpossibleEvidenceError:
    if not evidence:
        return ImpossibleEvidenceError("The model is impossible: every assignment has weight zero.")
    shown = [
        f"{key}={value!s}" if np.isscalar(value) else f"{key}=[...]"
        for key, value in list(evidence.items())[:8]
    ]
    rest = f" and {len(evidence) - 8:,} more" if len(evidence) > 8 else ""
    return ImpossibleEvidenceError(
        f"The evidence ({', '.join(shown)}{rest}) is impossible: its probability is zero."
    )
