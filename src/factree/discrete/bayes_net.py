"""Bayes nets: a conditional table for each variable, given its parents."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from factree.discrete import evidence as findings
from factree.discrete import structure
from factree.discrete.conditionals import (
    ROW_TOLERANCE,
    effect_name,
    parent_sizes,
    row_name,
    table_shape,
    wrong_sum_message,
    wrong_sums,
)
from factree.discrete.domain import Domain, Selection, Variable, state_names
from factree.discrete.evidence import Evidence
from factree.discrete.factor_graph import FactorGraph
from factree.discrete.model import Model
from factree.discrete.noisy_max import NoisyMax
from factree.discrete.storage import NOISY_MAX, Product, Tables, as_table, as_weights, starts_of
from factree.errors import InvalidValueError, LimitError, ShapeError
from factree.markup import notebook_table
from factree.runtime.arrays import Floats, Indices
from factree.symbolic.graph import Lists


class Path(NamedTuple):
    """A path between two variables, whichever way its arcs point."""

    variables: tuple[str, ...]
    blocked_by: str | None
    description: str

    @property
    def active(self) -> bool:
        return self.blocked_by is None

    def __str__(self) -> str:
        return self.description


class BayesNet(Model):
    """A table has an axis for each parent, and then one for the variable, which sums to 1."""

    def __init__(self) -> None:
        super().__init__()
        self._parents: list[list[int]] = []
        self._tables: list[Floats | NoisyMax] = []

    def __repr__(self) -> str:
        arcs = sum(map(len, self._parents))
        return f"<BayesNet of {len(self._parents):,} variables and {arcs:,} arcs>"

    def _repr_html_(self) -> str:
        def row(name: str) -> tuple[str, str]:
            given = f" | {', '.join(parents)}" if (parents := self.parents(name)) else ""
            return f"p({name}{given})", f"{len(self.states(name)):,} states"

        return notebook_table(self, map(row, self.variables))

    @classmethod
    def from_tables(
        cls,
        states: Mapping[str, int | Sequence[str]],
        parents: Mapping[str, Sequence[str]],
        tables: Mapping[str, ArrayLike],
        *,
        normalize: bool = False,
    ) -> "BayesNet":
        """A whole net, in any order. Variables keep the order of `states`."""
        net = cls()
        for name, own in states.items():
            net._domain.add(name, state_names(name, own))
        net._domain.select([*parents, *tables])
        for name, own_states in zip(states, net._domain.states, strict=True):
            if name not in tables:
                raise InvalidValueError(f"{name!r} has no table.")
            own_parents = net._domain.select(parents.get(name, ()))
            net._tables.append(net._checked(name, own_states, own_parents, tables[name], normalize))
            net._parents.append(own_parents)
        structure.parents_first(net._parents, net._domain.names)
        return net

    @classmethod
    def _of_checked(
        cls, domain: Domain, parents: list[list[int]], tables: list[Floats | NoisyMax]
    ) -> "BayesNet":
        """For the readers, which check many tables at once."""
        net = cls()
        net._domain = domain
        net._parents = parents
        net._tables = tables
        net._compile()
        return net

    def _checked(
        self,
        name: str,
        states: tuple[str, ...],
        parents: list[int],
        table: ArrayLike,
        normalize: bool,
    ) -> Floats:
        shape = table_shape(self._domain, name, len(states), parents)
        weights = as_weights(table, f"The table of {name!r}")
        if weights.shape != shape:
            raise ShapeError(
                f"The table of {name!r} needs shape {shape}, an axis for each parent and then its "
                f"own, not {weights.shape}."
            )
        rows = weights.reshape(-1, len(states))
        with np.errstate(over="ignore"):
            sums = rows.sum(axis=1)
        if (is_wrong := wrong_sums(sums, math.inf if normalize else ROW_TOLERANCE)).any():
            row = int(is_wrong.argmax())
            raise InvalidValueError(
                wrong_sum_message(row_name(self._domain, name, parents, row), sums[row])
            )
        rows /= sums[:, np.newaxis]
        return weights

    def add(
        self,
        name: str,
        states: int | Sequence[str],
        table: ArrayLike,
        parents: Selection = (),
        *,
        normalize: bool = False,
    ) -> int:
        """A variable whose parents are already there. Returns its number."""
        names = state_names(name, states)
        own_parents = self._domain.select(parents)
        weights = self._checked(name, names, own_parents, table, normalize)
        return self._append(name, names, own_parents, weights)

    def _append(
        self, name: str, states: tuple[str, ...], parents: list[int], weights: Floats | NoisyMax
    ) -> int:
        number = self._domain.add(name, states)
        self._parents.append(parents)
        self._tables.append(weights)
        self._compiled = None
        return number

    def add_noisy_or(
        self,
        name: str,
        states: int | Sequence[str],
        causes: Mapping[str, float | Sequence[float]],
        leak: float = 0.0,
    ) -> int:
        """A variable with the states (off, on), which each cause turns on independently.

        A cause has one chance, for its second state, or one for each of its states. `leak` is the
        chance that something else turns it on.
        """
        if len(names := state_names(name, states)) != 2:
            raise ShapeError(f"The noisy-OR {name!r} needs 2 states, off and on, not {len(names)}.")

        def effects(cause: str, given: float | Sequence[float], size: int) -> Floats:
            chances = as_weights(given, f"The chance of {cause!r}")
            chances = chances if chances.ndim else np.array([0, chances])
            if chances.shape != (size,) or chances.max() > 1:
                raise InvalidValueError(f"{cause!r} needs {size} chances from 0 to 1, not {given}.")
            return np.array([1 - chances, chances]).T

        by_cause = {c: effects(c, given, len(self.states(c))) for c, given in causes.items()}
        return self.add_noisy_max(name, names, by_cause, effects("leak", [leak], 1)[0])

    def add_noisy_max(
        self,
        name: str,
        states: int | Sequence[str],
        causes: Mapping[str, ArrayLike],
        leak: ArrayLike | None = None,
    ) -> int:
        """A variable whose states rise in degree, and which takes the highest that a cause gives.

        A cause has a row for each of its states: the distribution of what it gives by itself.
        `leak` is such a row for everything else, which by default gives the first state.
        """
        names = state_names(name, states)
        parents = list(map(self._domain.number, causes))
        sizes = parent_sizes(self._domain, name, parents)
        count = len(names)
        given = [*causes.items(), ("leak", np.eye(1, count)[0] if leak is None else leak)]
        parts = [as_weights(rows, f"The effect of {cause!r}") for cause, rows in given]
        shapes = [*((size, count) for size in sizes), (count,)]
        for (cause, _), part, shape in zip(given, parts, shapes, strict=True):
            if part.shape != shape:
                raise ShapeError(f"The effect of {cause!r} needs shape {shape}, not {part.shape}.")
        effects = np.vstack(parts)
        with np.errstate(over="ignore"):
            sums = effects.sum(axis=1)
        for row in np.flatnonzero(wrong_sums(sums, ROW_TOLERANCE)).tolist():
            wrong = effect_name(self._domain, name, parents, row)
            raise InvalidValueError(f"{wrong} sums to {sums[row]:.7g}, not 1.")
        noisy = NoisyMax(effects / sums[:, np.newaxis], sizes, np.arange(count))
        return self._append(name, names, parents, noisy.compact())

    def _product(self) -> Product:
        scopes = [[*own, child] for child, own in enumerate(self._parents)]
        starts = starts_of(list(map(len, scopes))).astype(np.int32)
        items = np.fromiter(itertools.chain.from_iterable(scopes), np.int32, starts[-1])
        noisy = {v: own for v, own in enumerate(self._tables) if isinstance(own, NoisyMax)}
        plain = {v: own for v, own in enumerate(self._tables) if not isinstance(own, NoisyMax)}
        values = np.concatenate([np.zeros(0), *plain.values()], axis=None)
        offsets = [NOISY_MAX] * len(scopes)
        offset = 0
        for variable, table in plain.items():  # as views, so that the numbers are held once
            self._tables[variable] = values[offset : offset + table.size].reshape(table.shape)
            offsets[variable] = offset
            offset += table.size
        sizes = self._domain.sizes()
        tables = Tables(sizes, Lists(starts, items), np.array(offsets, np.int64), values)
        return Product(tables, values, 0.0, noisy)

    def _irrelevant(self, needed: Iterable[int]) -> list[int]:
        kept = structure.with_ancestors(self._parents, needed)
        return [variable for variable in range(len(self._parents)) if variable not in kept]

    def _names(self, numbers: Iterable[int]) -> tuple[str, ...]:
        return tuple(self._domain.names[number] for number in numbers)

    def parents(self, variable: Variable) -> tuple[str, ...]:
        return self._names(self._parents[self._domain.number(variable)])

    def children(self, variable: Variable) -> tuple[str, ...]:
        number = self._domain.number(variable)
        return self._names(child for child, own in enumerate(self._parents) if number in own)

    def table(self, variable: Variable) -> Floats:
        """A copy of P(variable | parents)."""
        number = self._domain.number(variable)
        return as_table(self._tables[number], repr(self._domain.names[number]))

    @property
    def parameter_count(self) -> int:
        """How many numbers can be chosen freely in tables of these shapes."""
        return sum(math.prod(own.shape[:-1]) * (own.shape[-1] - 1) for own in self._tables)

    @property
    def joint_parameter_count(self) -> int:
        """The same for one table over all the variables."""
        return math.prod(map(len, self._domain.states)) - 1

    def to_factor_graph(self, evidence: Evidence = None) -> FactorGraph:
        """A factor for each table, sliced at the observed variables, which are left out.

        The graph's total weight is the probability of the evidence.
        """
        known = findings.parse(self._domain, evidence)
        graph = FactorGraph()
        states = known.states.tolist()
        names = self._domain.names
        for name, own_states, state in zip(names, self._domain.states, states, strict=True):
            if state < 0:
                graph.add_variable(name, own_states)
        for scope, weights in self._compile().product.times(known.likelihoods).factors():
            free = [names[v] for v in scope if states[v] < 0]
            own = [states[v] for v in scope]
            if isinstance(weights, NoisyMax):
                weights = weights.given(own).compact()
            else:
                weights = weights[tuple(slice(None) if state < 0 else state for state in own)]
            if isinstance(weights, NoisyMax):
                graph._add_noisy_max(free, weights)
            else:
                graph.add_factor(free, weights)
        return graph

    def _draw(
        self, count: int, evidence: Evidence, rng: np.random.Generator, memory_limit: float | None
    ) -> Indices:
        if evidence:
            return super()._draw(count, evidence, rng, memory_limit)
        draws = np.empty((len(self._parents), count), np.int32)
        for variable in structure.parents_first(self._parents, self._domain.names):
            if isinstance(table := self._tables[variable], NoisyMax):
                draws[variable] = table.draw([draws[v] for v in self._parents[variable]], rng)
                continue
            bounds = table.cumsum(axis=-1)
            bounds /= bounds[..., -1:]
            rows = tuple(draws[self._parents[variable]])
            uniforms = rng.random(count)
            draws[variable] = sum(
                bounds[(*rows, state)] <= uniforms for state in range(bounds.shape[-1] - 1)
            )
        return draws

    def _disjoint(self, *selections: Selection) -> list[set[int]]:
        sets = [set(self._domain.select(selection)) for selection in selections]
        for first, second in itertools.combinations(sets, 2):
            if shared := first & second:
                name = self._domain.names[min(shared)]
                raise InvalidValueError(
                    f"{name!r} is in two of the three sets, which must not meet."
                )
        return sets

    def d_separated(self, a: Selection, b: Selection, given: Selection = ()) -> bool:
        """Whether the arcs alone make `a` independent of `b` once `given` is observed."""
        sources, targets, observed = self._disjoint(a, b, given)
        return structure.reachable(self._parents, sources, observed).isdisjoint(targets)

    def paths(
        self, a: Selection, b: Selection, given: Selection = (), *, max_paths: int = 1000
    ) -> list[Path]:
        """Every path from `a` to `b`, active ones first, each with what blocks it."""
        sources, targets, observed = self._disjoint(a, b, given)
        opened = structure.with_ancestors(self._parents, observed)
        found = list[Path]()
        for path in structure.simple_paths(self._parents, sorted(sources), targets):
            if len(found) >= max_paths:
                raise LimitError(
                    f"There are over {max_paths:,} paths. Raise max_paths, or ask d_separated."
                )
            names = self._names(path)
            verdict = "active"
            blocked_by = None
            if block := structure.blocker(self._parents, path, observed, opened):
                node, is_collider = block
                blocked_by = self._domain.names[node]
                why = (
                    "a collider with nothing observed at or below it" if is_collider else "observed"
                )
                verdict = f"blocked by {blocked_by} ({why})"
            arrows = [
                " -> " if u in self._parents[v] else " <- " for u, v in itertools.pairwise(path)
            ]
            drawn = "".join(map("".join, zip(names, [*arrows, ": "], strict=True)))
            found.append(Path(names, blocked_by, drawn + verdict))
        return sorted(found, key=lambda path: (not path.active, len(path.variables)))

    def markov_blanket(self, variable: Variable) -> tuple[str, ...]:
        """Its parents, its children and their other parents."""
        number = self._domain.number(variable)
        families = ([child, *own] for child, own in enumerate(self._parents))
        members = {member for family in families if number in family for member in family}
        return self._names(sorted(members - {number}))

    def moral_graph(self) -> dict[str, tuple[str, ...]]:
        """Each variable's neighbours, once parents are joined and directions are dropped."""
        neighbours = structure.moral_neighbours(self._parents)
        return {
            name: self._names(sorted(own))
            for name, own in zip(self._domain.names, neighbours, strict=True)
        }
