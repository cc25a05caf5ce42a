"""The cliques of a Bayes net."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from factree.core.variables import Keys
from factree.errors import UnknownVariableError
from factree.gaussian.index import VariableIndex
from factree.linear.analysis import block_graph
from factree.markup import notebook_table
from factree.symbolic.graph import Lists
from factree.symbolic.tree import clique_tree, cut_after, elimination_tree


@dataclass(eq=False, repr=False)
class Clique:
    """The density of `frontals` given `separator`. `net[variable]` has each one's conditional."""

    frontals: list[Keys]
    separator: list[Keys]
    parent: "Clique | None" = None
    children: list["Clique"] = field(default_factory=list)

    def __repr__(self) -> str:
        given = f" | {', '.join(map(str, self.separator))}" if self.separator else ""
        return f"p({', '.join(map(str, self.frontals))}{given})"


class BayesTree:
    """Iterate for the cliques, children first, or index by a frontal variable for its own."""

    def __init__(self, cliques: Sequence[Clique]) -> None:
        self._cliques = cliques
        self._homes = {variable: clique for clique in cliques for variable in clique.frontals}
        self.roots = [clique for clique in cliques if clique.parent is None]

    def __len__(self) -> int:
        return len(self._cliques)

    def __iter__(self) -> Iterator[Clique]:
        return iter(self._cliques)

    def __getitem__(self, variable: Keys) -> Clique:
        if variable not in self._homes:
            raise UnknownVariableError(f"{variable} is not one eliminated variable.")
        return self._homes[variable]

    def __repr__(self) -> str:
        return f"<BayesTree of {len(self):,} cliques>"

    def _outline(self) -> Iterator[list[str]]:
        waiting = [(0, root) for root in self.roots]
        while waiting:
            depth, clique = waiting.pop()
            yield ["\N{MIDDLE DOT} " * depth + f"{clique!r:.200}"]
            waiting += [(depth + 1, child) for child in clique.children]

    def _repr_html_(self) -> str:
        return notebook_table(self, self._outline())


def bayes_tree(index: VariableIndex, count: int, conditionals: Lists) -> BayesTree:
    """From the variables in each of the first `count` variables' conditionals; NONE is skipped."""
    owners = np.arange(count, dtype=np.int32).repeat(np.diff(conditionals.start))
    pairs = np.column_stack([owners, conditionals.items])[conditionals.items > owners].ravel()
    graph = block_graph(Lists(np.arange(0, len(pairs) + 1, 2, dtype=np.int32), pairs), index.sizes)
    tree = elimination_tree(graph.neighbours, graph.sizes, np.arange(len(index), dtype=np.int32))
    found = clique_tree(graph.factors, graph.neighbours, cut_after(tree, count))
    keys = list(index)
    cliques = {}
    for number, (first, end) in enumerate(itertools.pairwise(found.first_frontal.tolist())):
        if found.order[first] < count:
            separator = found.separators.items[slice(*found.separators.start[number : number + 2])]
            frontals, given = (
                [keys[k] for k in sorted(found.order[part].tolist())]
                for part in (slice(first, end), separator)
            )
            cliques[number] = Clique(frontals, given)
    for number, clique in cliques.items():
        if parent := cliques.get(int(found.parent[number])):
            clique.parent = parent
            parent.children.append(clique)
    return BayesTree(list(cliques.values()))
