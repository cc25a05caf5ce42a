"""The format of the UAI competitions, and its evidence files. Tables are kept as written."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from factree.discrete.bayes_net import BayesNet
from factree.discrete.domain import MOST_STATES, MOST_VARIABLES, repeated, state_names
from factree.discrete.factor_graph import FactorGraph
from factree.discrete.model import Model
from factree.discrete.storage import MOST_AXES, Batch
from factree.errors import LimitError
from factree.io.discrete import dialects
from factree.io.discrete.formats import Dialect, Options
from factree.io.discrete.text import MOST_IMPLIED, Source, Words, spelt
from factree.runtime.arrays import Floats


def read(path: Path, options: Options) -> FactorGraph:
    source = Source(path)
    graph = FactorGraph()
    words = Words(source)
    if (kind := words.take(1, "MARKOV or BAYES")[0].upper()) not in ("MARKOV", "BAYES"):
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
    lengths = []
    entries = []
    for factor, scope in enumerate(scopes):
        lengths.append(needed := math.prod(sizes[variable] for variable in scope))
        if (found := words.integer(f"the length of table {factor}")) != needed:
            raise words.error(
                words.taken - 1, f"table {factor} needs {needed:,} entries, not {found:,}."
            )
        entries += words.take(needed, f"the {needed:,} entries of table {factor}")
    words.finish()
    values = np.array(words.source.numbers(entries, 0, "a table"))
    start = 0
    dialect = options.dialect
    if kind == "BAYES":
        shapes = [[sizes[variable] for variable in scope] for scope in scopes]
        graph.notes += _reorder_conditionals(source, values, shapes, dialect)
    elif dialect == "agrum" or (dialect is None and dialects.is_agrum_markov(source)):
        scopes = dialects.agrum_markov_scopes(source, scopes)
        graph.notes.append(dialects.NOTES["agrum"])
    for (_, length), run in itertools.groupby(zip(scopes, lengths, strict=True), _shape):
        rows = np.array([scope for scope, _ in run], np.int32)
        tables = values[start : start + len(rows) * length].reshape(-1, length)
        graph._append(Batch(rows, length * np.arange(len(rows)), tables))
        start += tables.size
    return graph


def _reorder_conditionals(
    source: Source, values: Floats, shapes: list[list[int]], dialect: Dialect | None
) -> list[str]:
    """Put each table into the standard order. Returns a note if it was in another."""
    starts = itertools.accumulate(map(math.prod, shapes), initial=0)
    tables = [values[start:end] for start, end in itertools.pairwise(starts)]
    dialect = dialect or dialects.of_bayes_file(source, tables, shapes)
    if dialect == "standard":
        return []
    for numbers, shape in zip(tables, shapes, strict=True):
        numbers[:] = dialects.as_read(numbers, shape, dialect).ravel()
    return [dialects.NOTES[dialect]]


def _shape(factor: tuple[list[int], int]) -> tuple[int, int]:
    return len(factor[0]), factor[1]


def read_evidence(path: Path) -> dict[int, int]:
    words = Words(Source(path))
    if len(words.words) % 2 == 0:  # a count of samples comes first
        words.integer("an odd count of numbers, or else a count of samples first", 1, 1)
    evidence = words.assignment(words.integer("the count of observed variables"))
    words.finish()
    return evidence


def _table_lines(scope: list[int], table: Floats, is_bayes: bool, dialect: Dialect) -> str:
    head = str(table.size)
    if dialect == "agrum" and is_bayes:
        table = table.transpose(dialects.file_axes(dialect, table.ndim))
    elif dialect == "agrum":
        table = table.transpose(np.argsort(scope)[::-1])
        head += f" # {{{spelt(sorted(scope), ', ')}}}"
    text = _wrapped(table.ravel())
    if dialect == "pgmpy":  # which reads no exponents
        text = re.sub(
            r"\b[\d.]++e\S+", lambda word: np.format_float_positional(float(word[0])), text
        )
    return f"\n{head}\n{text}"


def lines(model: Model, dialect: Dialect) -> Iterator[str]:
    """pgmpy mixes up the parents of a BAYES table, so it is given MARKOV."""
    numbers = {name: place for place, name in enumerate(model.variables)}
    factors = model.factors()
    sizes = [len(model.states(name)) for name in numbers]
    scopes = [[numbers[name] for name in scope] for scope, _ in factors]
    is_bayes = isinstance(model, BayesNet) and dialect != "pgmpy"
    is_agrum = dialect == "agrum"
    yield "BAYES" if is_bayes else "MARKOV"
    yield f"{len(sizes)}" + f" {dialects.AGRUM_MARKOV_COMMENT}" * (is_agrum and not is_bayes)
    yield f"{_wrapped(sizes)}\n{len(factors)}"
    for scope in scopes:
        comment = f"{dialects.AGRUM_SCOPE_COMMENT}{scope[-1]}" if is_agrum and is_bayes else ""
        yield _wrapped([len(scope), *scope]) + comment
    for scope, (_, table) in zip(scopes, factors, strict=True):
        yield _table_lines(scope, table, is_bayes, dialect)


def evidence_lines(states: list[int]) -> Iterator[str]:
    pairs = [number for pair in enumerate(states) if pair[1] >= 0 for number in pair]
    yield _wrapped([len(pairs) // 2, *pairs])


def _wrapped(numbers: list[int] | Floats) -> str:
    starts = range(0, len(numbers), 1000)
    return "\n".join([spelt(numbers[start : start + 1000], " ") for start in starts])
