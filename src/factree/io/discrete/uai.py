"""The format of the UAI competitions, and its evidence files. Tables are kept as written."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from factree.errors import LimitError
from factree.io.discrete.text import MOST_IMPLIED, Words, spelt
from factree.tables.bayes_net import BayesNet
from factree.tables.domain import MOST_STATES, MOST_VARIABLES, repeated, state_names
from factree.tables.factor_graph import FactorGraph
from factree.tables.model import Model
from factree.tables.storage import MOST_AXES, Batch, Floats


def read(path: Path, normalize: bool) -> FactorGraph:
    words, graph = Words(path), FactorGraph()
    if words.take(1, "MARKOV or BAYES")[0].upper() not in ("MARKOV", "BAYES"):
        raise words.source.unexpected(0, "MARKOV or BAYES")
    count = words.integer("the count of variables", 1, MOST_VARIABLES)
    sizes = words.integers(count, "a count of states", 1, MOST_STATES)
    if sum(sizes) > len(words.words) + MOST_IMPLIED:
        raise LimitError(f"{path}: it declares {sum(sizes):,} states that are in no table.")
    states = {size: state_names("", size) for size in set(sizes)}
    for variable, size in enumerate(sizes):
        graph._domain.add(str(variable), states[size])
    scopes = []
    for factor in range(words.integer("the count of factors")):
        arity = words.integer("a factor's count of variables", 0, MOST_AXES)
        scopes.append(scope := words.integers(arity, "a variable", 0, count - 1))
        if len(set(scope)) < arity:
            raise words.error(words.taken - 1, f"factor {factor} names {repeated(scope)} twice.")
    lengths, entries = [], []
    for factor, scope in enumerate(scopes):
        lengths.append(needed := math.prod(sizes[variable] for variable in scope))
        if (found := words.integer(f"the length of table {factor}")) != needed:
            raise words.error(
                words.taken - 1, f"table {factor} needs {needed:,} entries, not {found:,}."
            )
        entries += words.take(needed, f"the {needed:,} entries of table {factor}")
    words.finish()
    values, start = np.array(words.source.numbers(entries, 0, "a table")), 0
    for (_, length), run in itertools.groupby(zip(scopes, lengths, strict=True), _shape):
        rows = np.array([scope for scope, _ in run], np.int32)
        tables = values[start : start + len(rows) * length].reshape(-1, length)
        graph._append(Batch(rows, length * np.arange(len(rows)), tables))
        start += tables.size
    return graph


def _shape(factor: tuple[list[int], int]) -> tuple[int, int]:
    return len(factor[0]), factor[1]


def read_evidence(path: Path) -> dict[int, int]:
    words = Words(path)
    if not words.words:
        raise words.error(0, "the file is empty. A file with no evidence holds 0.")
    if len(words.words) % 2 == 0:  # a count of samples comes first
        words.integer("an odd count of numbers, or else a count of samples first", 1, 1)
    count = words.integer("the count of observed variables")
    pairs = words.integers(2 * count, "a variable and its state")
    words.finish()
    evidence = dict(zip(pairs[::2], pairs[1::2], strict=True))
    if len(evidence) < count:
        raise words.error(0, f"variable {repeated(pairs[::2])} is observed twice.")
    return evidence


def lines(model: Model) -> Iterator[str]:
    numbers, factors = {name: place for place, name in enumerate(model.variables)}, model.factors()
    sizes = [len(model.states(name)) for name in numbers]
    yield "BAYES" if isinstance(model, BayesNet) else "MARKOV"
    yield f"{len(sizes)}\n{_wrapped(sizes)}\n{len(factors)}"
    for scope, _ in factors:
        yield _wrapped([len(scope), *(numbers[name] for name in scope)])
    for _, table in factors:
        yield f"\n{table.size}\n{_wrapped(table.ravel())}"


def evidence_lines(states: list[int]) -> Iterator[str]:
    pairs = [number for pair in enumerate(states) if pair[1] >= 0 for number in pair]
    yield _wrapped([len(pairs) // 2, *pairs])


def _wrapped(numbers: list[int] | Floats) -> str:
    starts = range(0, len(numbers), 1000)
    return "\n".join([spelt(numbers[start : start + 1000], " ") for start in starts])
