"""Graphs, Bayes nets and Bayes trees in Graphviz's DOT language."""

import functools
import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from factree.core.table import FIXED
from factree.core.variables import Keys
from factree.discrete import bayes_net as discrete
from factree.discrete.model import Model
from factree.discrete.results import Beliefs, Posterior
from factree.errors import InvalidValueError, VariableTypeError
from factree.gaussian.bayes_net import BayesNet
from factree.gaussian.bayes_tree import BayesTree
from factree.gaussian.linear_graph import LinearGraph
from factree.markup import printable
from factree.plot.style import AMBER, BLUE, GREY, INK, PALE, RED
from factree.plot.subject import Drawable, Subject, name_of

_MOST_STATES_SHOWN = 12
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "&": "&amp;", "\n": r"\n"})
_PIECE = 2000  # Graphviz reads a quoted string of at most 16,384 bytes
_SHADED = {"style": "filled", "fillcolor": PALE}


def _quoted(value: object) -> str:
    """Graphviz would act on backslashes and HTML entities, even between quotes."""
    text = printable(str(value))
    pieces = (text[first : first + _PIECE] for first in range(0, len(text) or 1, _PIECE))
    return " + ".join(f'"{piece.translate(_ESCAPES)}"' for piece in pieces)


def _statement(head: str, **attributes: object) -> str:
    listed = ", ".join(f"{key}={_quoted(value)}" for key, value in attributes.items())
    return f"{head} [{listed}]" if listed else head


@functools.lru_cache(16)
def _factor_looks(name: str, colour: str) -> tuple[str, str]:
    """The attributes of a factor's square, and of its lines."""
    square = {"shape": "square", "style": "filled", "width": 0.13, "label": ""}
    line = {"color": RED, "style": "dashed"} if colour == RED else {}
    return _statement("", **square, color=colour, tooltip=name), _statement("", **line)


def _factor(number: int, members: Iterable[int], name: str, colour: str = INK) -> list[str]:
    square, line = _factor_looks(name, colour)
    return [f"f{number}{square}", *(f"f{number} -- v{member}{line}" for member in members)]


def _factor_graph(subject: Subject) -> Iterator[str]:
    problem = subject.problem
    numbers = itertools.count()
    flags = problem.flags.tolist()
    for name, family in problem.families.items():
        for number, label in enumerate(
            family.table.ids[: family.count].tolist(), family.variables.start
        ):
            look = _SHADED if flags[number] & FIXED else {}
            yield _statement(f"v{number}", label=f"{name}[{label}]", **look)
    for batches, colour in ((problem.batches, INK), (subject.rejected, RED)):
        for batch in batches:
            name = name_of(batch)
            for members in np.column_stack(batch.members()).tolist():
                yield from _factor(next(numbers), members, name, colour)


def _linear_graph(graph: LinearGraph) -> Iterator[str]:
    yield from (_statement(f"v{place}", label=keys) for place, keys in enumerate(graph.index))
    scopes = (scope for run in graph.runs for scope in graph.index.places[run.members].tolist())
    for number, scope in enumerate(filter(None, scopes)):
        yield from _factor(number, scope, "linear")


def _conditionals(net: BayesNet) -> Iterator[str]:
    places = {keys: place for place, keys in enumerate(net.index)}
    for keys, place in places.items():
        yield _statement(
            f"v{place}", label=keys, **{"style": "dashed"} if place >= len(net) else {}
        )
    for place, conditional in enumerate(net):
        yield from (f"v{places[parent]} -> v{place}" for parent in conditional.separator)


def _listed(variables: Sequence[Keys]) -> str:
    return ", ".join(map(str, variables))


def _cliques(tree: BayesTree) -> Iterator[str]:
    numbers = {clique: number for number, clique in enumerate(tree)}
    for clique, number in numbers.items():
        text = " | ".join(map(_listed, filter(None, (clique.frontals, clique.separator))))
        label = "\n".join(textwrap.wrap(text, 40, break_long_words=False))
        yield _statement(f"c{number}", label=label, shape="box", style="rounded")
        if clique.parent is not None:
            yield f"c{numbers[clique.parent]} -> c{number}"


def _discrete_variables(
    model: Model, given: Any, posterior: Posterior | Beliefs | None, blockers: set[str | None]
) -> Iterator[str]:
    observed = set(model._domain.select(given))
    for number, name in enumerate(model.variables):
        lines = [name]
        look = dict(_SHADED) if number in observed else {}
        if posterior is not None and name in posterior.marginals:
            shares = posterior.marginals._likeliest(name, _MOST_STATES_SHOWN)
            lines += [f"{state}: {share:.3g}" for state, share in shares]
            look |= {"shape": "box", "style": "rounded,filled" if look else "rounded"}
        if name in blockers:
            look |= {"color": RED, "penwidth": "2"}
        yield _statement(f"v{number}", label="\n".join(lines), **look)


def _arcs(net: discrete.BayesNet, paths: Sequence[discrete.Path]) -> Iterator[str]:
    looks: dict[frozenset[str], dict[str, object]] = {}
    for path in sorted(paths, key=lambda path: path.active):  # so that an active one wins
        look = {"color": BLUE} if path.active else {"color": AMBER, "style": "dashed"}
        for a, b in itertools.pairwise(path.variables):
            if a not in net.parents(b) and b not in net.parents(a):
                raise InvalidValueError(f"This net has no arc between {a!r} and {b!r}.")
            looks[frozenset((a, b))] = {**look, "penwidth": 2.2}
    for number, name in enumerate(net.variables):
        for parent in net.parents(name):
            head = f"v{net._domain.number(parent)} -> v{number}"
            yield _statement(head, **looks.get(frozenset((parent, name)), {}))


def _tables(model: Model) -> Iterator[str]:
    start, items = model._compile().product.tables.scopes
    for number, (first, end) in enumerate(itertools.pairwise(start.tolist())):
        yield from _factor(number, items[first:end].tolist(), "table")


def dot(
    item: "Drawable | LinearGraph | BayesNet | BayesTree | Model",
    *,
    given: Mapping[Any, Any] | Iterable[Any] = (),
    paths: Sequence[discrete.Path] = (),
    posterior: Posterior | Beliefs | None = None,
) -> str:
    """Graphviz text for a factor graph, Bayes net or Bayes tree, Gaussian or discrete.

    For a discrete model, `given` variables are shaded and `posterior` adds the probabilities.
    `paths`, from `net.paths`, are blue if active, and else dashed with a ring on what blocks them.
    """
    statements: Iterable[str]
    if paths and not (
        isinstance(item, discrete.BayesNet) and all(isinstance(p, discrete.Path) for p in paths)
    ):
        raise VariableTypeError("paths= takes what a discrete Bayes net's `paths` returned.")
    if isinstance(item, Model):
        variables = _discrete_variables(item, given, posterior, {p.blocked_by for p in paths})
        edges = _arcs(item, paths) if isinstance(item, discrete.BayesNet) else _tables(item)
        statements = itertools.chain(variables, edges)
    elif given != () or posterior is not None:
        raise VariableTypeError("given= and posterior= are for discrete models.")
    elif isinstance(item, BayesTree):
        statements = _cliques(item)
    elif isinstance(item, BayesNet):
        statements = _conditionals(item)
    elif isinstance(item, LinearGraph):
        statements = _linear_graph(item)
    else:
        statements = _factor_graph(Subject.of(item))
    is_directed = isinstance(item, BayesTree | BayesNet | discrete.BayesNet)
    settings = [
        _statement("node", fontname="Helvetica", fontsize=12, height=0.1, color=INK),
        _statement("edge", color=GREY),
        *([] if is_directed else [_statement("graph", layout="neato", overlap="false")]),
    ]
    body = "".join(f"  {line}\n" for line in itertools.chain(settings, statements))
    return f"{'digraph' if is_directed else 'graph'} {{\n{body}}}\n"
