"""A smoother's variables, factors and priors as an ordinary graph."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.elimination.graph import NONE, Indices
from factree.elimination.ranges import spans_of
from factree.gaussian.blocks import Blocks
from factree.gaussian.reduction import as_factors
from factree.incremental import queries
from factree.incremental.staging import estimates
from factree.incremental.store import LiveFamily, LiveGroup, Store
from factree.linear.front import Floats
from factree.model.charts import world_to_body
from factree.model.factor import Factors
from factree.model.graph import Graph
from factree.model.mixture import Mixtures
from factree.model.noise import information_roots
from factree.model.problem import Problem
from factree.model.table import HAS_VALUE
from factree.model.variables import Keys


def walk(store: Store, slots: list[int]) -> Indices:
    """The cliques of these variables' trees, priors too, with children first."""
    homes, (stack, found) = (
        store.variables["clique"][slots],
        np.empty((2, len(store.cliques)), np.int32),
    )
    homes = homes[homes != NONE]
    roots = list(dict.fromkeys(homes[store.cliques["parent"][homes] == NONE].tolist()))
    stack[: len(roots)] = roots
    listed: Indices = found[queries.list_trees(store.views()[0], stack, len(roots), found) :]
    return listed


def lists_of(store: Store, index: int) -> list[Indices]:
    """A clique's frontal variables, separator, factors and children."""
    _, _, start, _, _, _, *counts, _, _ = store.cliques.item(index)
    ends = list(itertools.accumulate(counts, initial=start))
    return [store.ints[first:end] for first, end in itertools.pairwise(ends)]


def prior_numbers(store: Store, index: int) -> Floats:
    size = int(store.cliques["row_count"][index])
    numbers = np.empty(size * (size + 3) // 2)
    queries.copy_prior(store.views()[0], index, numbers, False)
    return numbers


def key_of(store: Store, slot: int) -> Keys:
    number, label = map(int, store.labels[slot])
    return store.numbered_families[number][label]


def step_places(store: Store, slots: Indices) -> Indices:
    """Where the variables' unknowns are in `numbers`."""
    variables = store.variables[slots]
    return spans_of(variables["block"] + variables["size"], variables["dim"]).astype(np.int32)


def block_columns(store: Store, slots: list[int], start: int, count: int) -> Floats:
    blocks = store.variables["block"][slots][:, np.newaxis]
    columns: Floats = store.numbers[blocks + np.arange(start, start + count)]
    return columns


def add_variables(
    graph: Graph, store: Store, family: LiveFamily, slots: list[int], values: Floats
) -> None:
    keys, table = Keys(family.family, store.labels[slots, 1]), graph.table_for(family.family)
    rows = table.include(keys.ids)
    table.values[rows] = values
    table.flags[rows] |= HAS_VALUE
    for component, is_held in enumerate(
        block_columns(store, slots, family.holds, family.space.dim).T > 0
    ):
        if is_held.any():
            graph.fix(keys[is_held], [component])


def factors_of(store: Store, group: LiveGroup, slots: NDArray[Any]) -> Factors:
    rows = store.factors["row"][slots]
    columns = dict(zip(group.data_slots, (column[rows] for column in group.columns()), strict=True))
    for slot, members in zip(
        group.form.residual.variable_slots, group.members[rows].T, strict=True
    ):
        columns[slot] = store.labels[members, 1][:, np.newaxis]
    return Factors(group.form, group.arguments, (len(rows),), [columns[k] for k in sorted(columns)])


def points_graph(
    store: Store, variables: list[int], factors: list[int]
) -> tuple[Graph, Indices, Indices]:
    """The graph at the points of linearisation, without priors, and the slots in its own order."""
    graph, variable_order, factor_order = Graph(), [], []
    slots, listed = np.array(variables, np.int32), np.array(factors, np.int32)
    for family in store.families.values():
        if own := slots[store.variables["family"][slots] == family.number].tolist():
            add_variables(
                graph, store, family, own, block_columns(store, own, 0, family.space.size)
            )
            variable_order += own
    for group in store.groups.values():
        if own := listed[store.factors["group"][listed] == group.number].tolist():
            graph.add(factors_of(store, group, np.array(own)))
            factor_order += own
    return graph, np.array(variable_order, np.int32), np.array(factor_order, np.int32)


def _add_priors(graph: Graph, store: Store, priors: Indices, slots: Indices) -> None:
    problem, number = Problem.of(graph), np.empty(len(store.variables), np.int32)
    number[slots] = np.arange(len(slots))
    for index in priors.tolist():
        given, size = lists_of(store, index)[1], int(store.cliques["row_count"][index])
        lower = np.zeros((size, size))
        lower[np.tril_indices(size)] = prior_numbers(store, index)[:-size]
        rows = lower.T if store.use_qr else information_roots(lower + np.tril(lower, -1).T)[0]
        sizes, first = tuple(store.variables["dim"][given].tolist()), 0
        for slot, dim in zip(given.tolist(), sizes, strict=True):
            family = list(store.families.values())[store.variables["family"][slot]]
            if family.shifts and not problem.families[family.family.name].shifts:
                change = world_to_body(
                    family.space, block_columns(store, [slot], 0, family.space.size)
                )[0]
                rows[:, first : first + dim] = rows[:, first : first + dim] @ np.linalg.inv(change)
            first += dim
        for factors in as_factors(
            problem, Blocks(number[given][np.newaxis], sizes, rows[np.newaxis])
        ):
            graph.add(factors)


def as_graph(store: Store, variables: list[int], *, at_estimates: bool) -> Graph:
    """The trees of these variables, which must be all of theirs."""
    cliques = walk(store, variables)
    factors = [slot for index in cliques.tolist() for slot in lists_of(store, index)[2].tolist()]
    factors.sort(key=store.factors["serial"].item)
    graph, slots, _ = points_graph(store, variables, factors)
    _add_priors(graph, store, cliques[store.cliques["frontal_count"][cliques] == 0], slots)
    if at_estimates:
        _move_to_estimates(graph, store, slots)
    return graph


def _move_to_estimates(graph: Graph, store: Store, slots: Indices) -> None:
    for family in store.families.values():
        if own := slots[store.variables["family"][slots] == family.number].tolist():
            graph.tables[family.family.name].values[: len(own)] = estimates(store, family, own)


def winners(store: Store, factors: list[int]) -> NDArray[np.intp]:
    """The likeliest component of each of these mixtures, at the estimates."""
    found, listed = np.empty(len(factors), np.intp), np.array(factors, np.int32)
    for group in store.groups.values():
        if (is_own := store.factors["group"][listed] == group.number).any():
            members = np.unique(group.members[store.factors["row"][listed[is_own]]])
            graph, slots, _ = points_graph(store, members.tolist(), listed[is_own].tolist())
            _move_to_estimates(graph, store, slots)
            problem = Problem.of(graph)
            found[is_own] = Mixtures(problem.batches[0]).winners(problem.values)
    return found
