"""What queries on a discrete model return."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.discrete.domain import Domain, Selection, Variable
from factree.errors import ShapeError, UnknownVariableError, VariableTypeError
from factree.markup import notebook_table
from factree.runtime.arrays import Floats, Indices
from factree.symbolic.graph import Lists


class Marginals(Mapping[str, Floats]):
    """Each variable's probabilities, in the order of its states.

    A family's name, or an array of variables, gives an array with one more axis.
    """

    def __init__(
        self,
        domain: Domain,
        starts: NDArray[np.int64],
        values: Floats,
        wanted: list[int] | None = None,
    ) -> None:
        self._domain = domain
        self._starts = starts
        self._values = values
        self._held = range(len(starts) - 1) if wanted is None else dict.fromkeys(wanted)

    def __getitem__(self, variables: Selection) -> Floats:
        number = self._domain.numbers.get(variables) if isinstance(variables, str) else None
        if number is not None and number in self._held:
            return self._values[self._starts.item(number) : self._starts.item(number + 1)]
        numbers = self._domain.array(variables)
        for number in numbers.ravel().tolist():
            if number not in self._held:
                name = self._domain.names[number]
                raise UnknownVariableError(f"{name!r} is not among the variables of this query.")
        sizes = np.unique(self._starts[numbers + 1] - self._starts[numbers])
        if len(sizes) != 1:
            raise ShapeError("Marginals stack only for variables with equally many states.")
        return self._values[self._starts[numbers][..., np.newaxis] + np.arange(sizes[0])]

    def __contains__(self, variable: Any) -> bool:
        try:
            return self._domain.number(variable) in self._held
        except (UnknownVariableError, VariableTypeError):
            return False

    def get(self, variable: Any, default: Any = None) -> Any:
        try:
            return self[variable]
        except UnknownVariableError:
            return default

    def __iter__(self) -> Iterator[str]:
        return map(self._domain.names.__getitem__, self._held)

    def __len__(self) -> int:
        return len(self._held)

    def __repr__(self) -> str:
        return f"<Marginals of {len(self):,} variables>"

    def _likeliest(self, name: str, count: int) -> list[tuple[str, float]]:
        """At most `count` entries: the likeliest states in their order, then the others as one."""
        probabilities = self[name]
        states = self._domain.states[self._domain.number(name)]
        if len(states) <= count:
            return list(zip(states, probabilities.tolist(), strict=True))
        shown, others = np.split(np.argsort(-probabilities, kind="stable"), [count - 1])
        rest = f"({len(others):,} others)", float(probabilities[others].sum())
        return [*((states[k], float(probabilities[k])) for k in np.sort(shown)), rest]

    def _rows(self) -> Iterator[list[str]]:
        for name in self:
            yield [name, *(f"{state}: {share:.4g}" for state, share in self._likeliest(name, 6))]

    def _repr_html_(self) -> str:
        return notebook_table(self, self._rows())


@dataclass(frozen=True, eq=False)
class Posterior:
    """`log_evidence` is the natural logarithm of the model's total weight given the evidence."""

    marginals: Marginals
    log_evidence: float

    def __repr__(self) -> str:
        count = len(self.marginals)
        return f"<Posterior of {count:,} variables, with log evidence {self.log_evidence:.7g}>"

    def _repr_html_(self) -> str:
        return notebook_table(self, self.marginals._rows())


class Explanation(NamedTuple):
    """The best states, and the logarithm of their joint probability with the evidence."""

    states: dict[str, str]
    log_probability: float


@dataclass(frozen=True, eq=False)
class Beliefs:
    """What belief propagation reached. With `maximize`, the marginals are max-marginals."""

    marginals: Marginals
    converged: bool
    exact: bool  # the graph is a tree, and was swept twice
    iterations: int
    change: float  # the most that a probability in a message moved in the last iteration
    messages: "Messages"

    def __repr__(self) -> str:
        state = "exact" if self.exact else "converged" if self.converged else "not converged"
        count = len(self.marginals)
        return f"<Beliefs of {count:,} variables, {state} after {self.iterations} iterations>"

    def _repr_html_(self) -> str:
        return notebook_table(self, self.marginals._rows())


class Messages:
    """The normalised messages. Factors are numbered in order of adding, from 0."""

    def __init__(
        self,
        domain: Domain,
        scopes: Lists,
        starts: NDArray[np.int64],
        logs: Floats,
        states: Indices,
    ) -> None:
        self._domain = domain
        self._scope_starts = scopes.start
        self._variables = scopes.items
        self._starts = starts
        self._logs = logs
        self._states = states

    def __repr__(self) -> str:
        return f"<Messages on {len(self._variables):,} edges>"

    def _slot(self, factor: int, variable: Variable) -> int:
        number = self._domain.number(variable)
        if 0 <= factor < len(self._scope_starts) - 1:
            for slot in range(*self._scope_starts[factor : factor + 2]):
                if self._variables[slot] == number:
                    return slot
        raise UnknownVariableError(
            f"Factor {factor} does not touch {self._domain.names[number]!r}."
        )

    def _at(self, slot: int) -> Floats:
        return self._logs[self._starts[slot] : self._starts[slot + 1]]

    def to_variable(self, factor: int, variable: Variable) -> Floats:
        return _normalized(self._at(self._slot(factor, variable)))

    def to_factor(self, variable: Variable, factor: int) -> Floats:
        own = self._slot(factor, variable)
        number = self._variables[own]
        logs = np.zeros_like(self._at(own))
        for slot in np.flatnonzero(self._variables == number).tolist():
            logs += 0 if slot == own else self._at(slot)
        if self._states[number] >= 0:
            logs[np.arange(len(logs)) != self._states[number]] = -np.inf
        return _normalized(logs)


def _normalized(logs: Floats) -> Floats:
    weights = np.exp(logs - logs.max())
    return np.asarray(weights / weights.sum())
