"""The queries that Bayes nets and factor graphs both answer."""

import abc
import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.discrete import enumeration
from factree.discrete import evidence as findings
from factree.discrete.chains import Chains, decompose
from factree.discrete.domain import Domain, Selection, Variable, is_integer, repeated
from factree.discrete.evidence import Evidence
from factree.discrete.exact import DRAWS_PER_CALL, Elimination
from factree.discrete.junction import FREE, PRUNED, JunctionTree, Purpose, junction_tree
from factree.discrete.marginal_map import STEPS_PER_FACTOR, best_states
from factree.discrete.propagation import Schedule, Settings, propagate
from factree.discrete.results import Beliefs, Explanation, Marginals, Posterior
from factree.discrete.storage import Product, as_table, starts_of, table_entries
from factree.errors import ImpossibleEvidenceError, InvalidValueError, LimitError
from factree.runtime import host
from factree.runtime.arrays import NONE, Floats, Indices

_KEPT_TREES = 16
_NUMBERS = (int, float, np.integer, np.floating)
_NO_VARIABLES = np.zeros(0, np.bool_)
_HALF_THE_MEMORY = host.memory_bytes() // 2


class Compiled(NamedTuple):
    """What queries share until the model changes."""

    product: Product
    state_starts: NDArray[np.int64]
    trees: dict[Any, JunctionTree]
    chains: dict[bool, Chains]  # by whether they are of flags

    @classmethod
    def of(cls, product: Product) -> "Compiled":
        return cls(product, starts_of(product.tables.sizes), {}, {})


class _Plan(NamedTuple):
    product: Product  # with the likelihoods, and with chains in place of factors that have no table
    states: Indices
    chains: Chains
    tree: JunctionTree
    is_last: NDArray[np.bool_]


def _memory_limit(given: float | None) -> float:
    limit = _HALF_THE_MEMORY if given is None else given
    if not (isinstance(limit, _NUMBERS) and limit >= 1):
        raise InvalidValueError(f"memory_limit must be a count of bytes, not {limit!r}.")
    return float(limit)


def _require_room_for_samples(count: int, variables: int) -> None:
    if 12 * int(count) * variables > _HALF_THE_MEMORY:
        raise LimitError(f"{count:,} samples would not fit in memory. Draw them in parts.")


def _is_asked(chains: Chains, asked: list[int] | None) -> NDArray[np.bool_]:
    """A query about all variables still sums over those that a noisy-MAX hides."""
    if asked is None:
        return np.asarray(chains.chain_of() == NONE)
    is_asked = np.zeros(len(chains.product.tables.sizes), np.bool_)
    is_asked[asked] = True
    return is_asked


class Model(abc.ABC):
    """Named discrete variables, and a weight for each assignment of their states.

    Evidence maps a variable to a state (its name or position), or to a likelihood for each state.
    """

    def __init__(self) -> None:
        self._domain = Domain()
        self._compiled: Compiled | None = None
        self.notes: list[str] = []  # what a reader changed or left out

    @abc.abstractmethod
    def _product(self) -> Product: ...

    def _irrelevant(self, needed: Iterable[int]) -> list[int]:
        """The variables whose factors sum to one when only these are asked about or observed."""
        return []

    def _compile(self) -> Compiled:
        if self._compiled is None:
            self._compiled = Compiled.of(self._product())
        return self._compiled

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(self._domain.names)

    def states(self, variable: Variable) -> tuple[str, ...]:
        return self._domain.states[self._domain.number(variable)]

    def factors(self) -> list[tuple[tuple[str, ...], Floats]]:
        """Each factor's variables, and a copy of its table with an axis for each."""
        names = self._domain.names
        return [
            (tuple(names[variable] for variable in scope), as_table(weights, f"Factor {number}"))
            for number, (scope, weights) in enumerate(self._compile().product.factors())
        ]

    @property
    def factor_count(self) -> int:
        return len(self._compile().product.tables.offsets)

    def _plan(
        self,
        evidence: Evidence,
        asked: list[int] | None,
        purpose: Purpose,
        memory_limit: float,
        *,
        maximize: bool = False,
        by_flags: bool = False,
    ) -> _Plan:
        whole, _, trees, known_chains = self._compile()
        known = findings.parse(self._domain, evidence)
        if asked is not None:
            known.states[self._irrelevant([*asked, *known.variables()])] = PRUNED
        if by_flags not in known_chains:
            known_chains[by_flags] = decompose(whole, by_flags=by_flags)
        chains = known_chains[by_flags]
        product = chains.product
        states = chains.with_hidden(known.states)
        if known.likelihoods:
            product = product.times(known.likelihoods)
        last = None
        is_last = _NO_VARIABLES
        if purpose != "marginals":
            is_last = _is_asked(chains, asked) if maximize or asked is not None else states == FREE
            is_last &= (states == FREE) & (product.tables.sizes > 1)
            last = np.flatnonzero(is_last).astype(np.int32)
        # A tree depends on which variables are observed, and not on their states.
        soft = [batch.scopes.tobytes() for batch in known.likelihoods]
        key = (purpose, by_flags, np.minimum(states, 0).tobytes(), is_last.tobytes(), *soft)
        tree = trees.pop(key, None)
        trees[key] = tree = tree or junction_tree(
            product.tables, states, len(known.states), last, purpose, memory_limit
        )
        if len(trees) > _KEPT_TREES:
            for oldest in list(trees)[:-_KEPT_TREES]:
                trees.pop(oldest, None)
        return _Plan(product, states, chains, tree, is_last)

    def _eliminate(
        self,
        evidence: Evidence,
        asked: list[int] | None,
        purpose: Purpose,
        memory_limit: float | None,
        maximize: bool = False,
    ) -> tuple[Elimination, Indices, NDArray[np.bool_]]:
        """The collected messages, the observed states, and which variables came last."""
        limit = _memory_limit(memory_limit)
        product, states, _, tree, is_last = self._plan(
            evidence, asked, purpose, limit, maximize=maximize
        )
        entries = self._compile().state_starts.item(-1) if purpose == "marginals" else 0
        maximized = is_last if maximize else _NO_VARIABLES
        try:
            done = Elimination(product, states, tree, limit, entries, maximized)
        except ImpossibleEvidenceError:
            raise findings.impossible(evidence) from None
        return done, states, is_last

    def memory_needed(self, evidence: Evidence = None) -> int | None:
        """The bytes that `infer` holds against its memory limit; None if they pass 8 PiB."""
        try:
            return self._plan(evidence, None, "marginals", _HALF_THE_MEMORY).tree.bytes_needed
        except LimitError:
            return None

    def infer(
        self,
        evidence: Evidence = None,
        *,
        variables: Selection | None = None,
        memory_limit: float | None = None,
    ) -> Posterior:
        """The exact marginals of all variables, or only of `variables`, which can cost less."""
        asked = None if variables is None else self._domain.select(variables)
        product, starts, _, _ = self._compile()
        is_tiny = len(self._domain.names) <= enumeration.MOST_VARIABLES
        if is_tiny and asked is None and memory_limit is None:
            states, likelihoods = findings.parse(self._domain, evidence)
            if not likelihoods and (found := enumeration.enumerated(product, states, starts)):
                values, log_total = found
                return Posterior(Marginals(self._domain, starts, values), log_total)
        done, _, _ = self._eliminate(evidence, asked, "marginals", memory_limit)
        marginals = Marginals(self._domain, starts, done.marginals(starts, asked), asked)
        return Posterior(marginals, done.log_total)

    def joint(
        self, variables: Selection, evidence: Evidence = None, *, memory_limit: float | None = None
    ) -> Floats:
        """P(variables | evidence), with an axis for each variable."""
        asked = self._domain.select(variables)
        if len(set(asked)) < len(asked):
            raise InvalidValueError(
                f"The query names {self._domain.names[repeated(asked)]!r} twice."
            )
        shape = [len(self._domain.states[variable]) for variable in asked]
        table_entries(shape, "The joint distribution")
        done, states, is_last = self._eliminate(evidence, asked, "joint", memory_limit)
        table = np.zeros(shape)
        place = tuple(slice(None) if is_last[v] else max(states[v], 0) for v in asked)
        table[place] = done.joint([variable for variable in asked if is_last[variable]])
        return table

    def conditional(
        self,
        variables: Selection,
        given: Selection,
        evidence: Evidence = None,
        *,
        memory_limit: float | None = None,
    ) -> Floats:
        """P(variables | given, evidence), with the axes of `given` first; 0 if it cannot occur."""
        conditions = self._domain.select(given)
        table = self.joint([conditions, variables], evidence, memory_limit=memory_limit)
        totals = table.sum(tuple(range(len(conditions), table.ndim)), keepdims=True)
        return np.asarray(table / np.where(totals > 0, totals, 1))

    def mutual_information(
        self,
        a: Selection,
        b: Selection,
        given: Selection = (),
        evidence: Evidence = None,
        *,
        memory_limit: float | None = None,
    ) -> float:
        """I(a; b | given) in nats, under the evidence. I(a; a) is the entropy of a."""
        first, second, conditions = (set(self._domain.select(part)) for part in (a, b, given))
        every = sorted(first | second | conditions)
        table = self.joint(every, evidence, memory_limit=memory_limit)

        def entropy(variables: set[int]) -> float:
            summed = table.sum(tuple(k for k, v in enumerate(every) if v not in variables))
            positive = np.extract(summed > 0, summed)
            return -float((positive * np.log(positive)).sum())

        apart = entropy(first | conditions) + entropy(second | conditions)
        return max(0.0, apart - entropy(set(every)) - entropy(conditions))

    def _search(
        self, evidence: Evidence, asked: list[int] | None, memory_limit: float
    ) -> tuple[Indices, float] | None:
        """The best states by `marginal_map.py`; None if a junction tree finds them sooner."""
        tree_steps = math.inf
        with contextlib.suppress(LimitError):
            tree = self._plan(evidence, asked, "choice", memory_limit, maximize=True).tree
            if tree.bytes_needed <= memory_limit:
                tree_steps = tree.layout.work_before.item(-1)
        if tree_steps < STEPS_PER_FACTOR * self.factor_count:
            return None
        try:
            plan = self._plan(evidence, asked, "marginals", memory_limit, by_flags=True)
            return best_states(
                plan.product,
                plan.states,
                is_maximized=_is_asked(plan.chains, asked),
                chain_of=plan.chains.chain_of(),
                position=plan.tree.layout.cliques.position,
                memory_limit=memory_limit,
                most_steps=tree_steps,
            )
        except ImpossibleEvidenceError:
            raise findings.impossible(evidence) from None
        except LimitError:
            if tree_steps < math.inf:
                return None
        raise LimitError(
            "Too many sets of causes could be the most probable to compare them all. Ask about "
            "fewer variables, or for an approximate answer use model.propagate(..., "
            "maximize=True), or --method loopy."
        )

    def most_probable(
        self,
        evidence: Evidence = None,
        *,
        variables: Selection | None = None,
        memory_limit: float | None = None,
    ) -> Explanation:
        """The best states of all variables, or of `variables` with the others summed out."""
        asked = None if variables is None else self._domain.select(variables)
        found = None
        if self._compile().product.noisy:
            found = self._search(evidence, asked, _memory_limit(memory_limit))
        if found is None:
            done, states, is_last = self._eliminate(evidence, asked, "choice", memory_limit, True)
            found = done.choose(is_last, np.full((len(states), 1), -1.0)).ravel(), done.log_total
        best_states, log_probability = found
        best = best_states.tolist()
        names = self._domain.names
        state_names = self._domain.states
        shown = range(len(names)) if asked is None else asked
        return Explanation(
            {names[v]: state_names[v][best[v]] for v in shown}, float(log_probability)
        )

    def _draw(
        self, count: int, evidence: Evidence, rng: np.random.Generator, memory_limit: float | None
    ) -> Indices:
        done, states, is_last = self._eliminate(evidence, None, "choice", memory_limit)
        _require_room_for_samples(count, len(states))
        uniforms = np.empty(len(states) * count)
        for first in range(0, len(uniforms), DRAWS_PER_CALL):
            rng.random(out=uniforms[first : first + DRAWS_PER_CALL])
        return done.choose(is_last, uniforms.reshape(len(states), count))

    def sample(
        self,
        count: int,
        evidence: Evidence = None,
        *,
        seed: int | np.random.Generator | None = None,
        memory_limit: float | None = None,
    ) -> dict[str, Indices]:
        """Independent exact draws: for each variable, the positions of `count` states."""
        if not is_integer(count) or count < 0:
            raise InvalidValueError(f"count must be a whole number from 0, not {count!r}.")
        _require_room_for_samples(count, len(self._domain.names))
        draws = self._draw(count, evidence, np.random.default_rng(seed), memory_limit)
        return dict(zip(self._domain.names, draws, strict=False))

    def propagate(
        self,
        evidence: Evidence = None,
        *,
        maximize: bool = False,
        schedule: Schedule = "auto",
        damping: float = 0.0,
        max_iterations: int = 200,
        tolerance: float = 1e-8,
    ) -> Beliefs:
        """Sum-product or max-product messages: exact on a tree, and otherwise approximate.

        "auto" sweeps a tree twice and is otherwise "sequential", where a factor sees the newest
        messages. In "parallel" all factors see those of the last iteration.
        """
        if schedule not in ("auto", "sequential", "parallel"):
            raise InvalidValueError(
                f"schedule must be 'auto', 'sequential' or 'parallel', not {schedule!r}."
            )
        if not 0 <= damping < 1:
            raise InvalidValueError(f"damping must be at least 0 and below 1, not {damping}.")
        if not is_integer(max_iterations) or max_iterations < 1:
            raise InvalidValueError(f"max_iterations must be at least 1, not {max_iterations!r}.")
        if not 0 <= tolerance < math.inf:
            raise InvalidValueError(f"tolerance must be finite and not negative, not {tolerance}.")
        settings = Settings(bool(maximize), schedule, float(damping), max_iterations, tolerance)
        product = self._compile().product
        known = findings.parse(self._domain, evidence)
        if known.likelihoods:
            product = product.times(known.likelihoods)
        try:
            return propagate(self._domain, product, known.states, settings)
        except ImpossibleEvidenceError:
            raise findings.impossible(evidence) from None
