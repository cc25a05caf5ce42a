"""A smoother's variables, factors and priors as an ordinary graph."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.launch import Launch, Port
from factree.core.charts import world_to_body
from factree.core.columns import Columns
from factree.core.dense_factor import dense_factors
from factree.core.factor import Factors
from factree.core.graph import Graph
from factree.core.noise import information_roots
from factree.core.problem import Batch, Problem
from factree.core.table import HAS_VALUE
from factree.core.variables import Keys
from factree.errors import ShapeError
from factree.gaussian.blocks import Blocks
from factree.gaussian.marginalization import as_factors
from factree.incremental import queries
from factree.incremental.kinds import LiveFamily, LiveGroup
from factree.incremental.layout import FIXED
from factree.incremental.rank import ROUNDED_ROW
from factree.incremental.staging import Staging, estimates
from factree.incremental.store import Store
from factree.runtime.arrays import NONE, Floats, Indices
from factree.symbolic.ranges import spans_of


def live_variables(store: Store) -> Indices:
    """Those in the tree, by family and then in order of creation."""
    slots = np.array([slot for f in store.families.values() for slot in f.slots.values()], np.int32)
    return slots.compress(store.variables["clique"][slots] != NONE)


def walk(store: Store, slots: list[int]) -> Indices:
    """The cliques of these variables' trees, priors too, with children first."""
    homes = store.variables["clique"][slots]
    (stack, found) = np.empty((2, len(store.cliques)), np.int32)
    homes = homes[homes != NONE]
    roots = list(dict.fromkeys(homes[store.cliques["parent"][homes] == NONE].tolist()))
    stack[: len(roots)] = roots
    listed: Indices = found[queries.list_trees(store.views()[0], stack, len(roots), found) :]
    return listed


def priors_among(store: Store, cliques: Indices) -> Indices:
    own = store.cliques[cliques]
    return cliques.compress(own["frontal_count"] + own["factor_count"] == 0)


def lists_of(store: Store, index: int) -> list[Indices]:
    """A clique's frontal variables, separator, factors and children."""
    clique = store.cliques[index]
    counts = [int(clique[f"{kind}_count"]) for kind in ("frontal", "separator", "factor", "child")]
    start = int(clique["lists"])
    ends = list(itertools.accumulate(counts, initial=start))
    return [store.ints[first:end] for first, end in itertools.pairwise(ends)]


def prior_rows(store: Store, index: int) -> Floats:
    """A prior as the rows [A b] of a linear factor on its variables' steps."""
    prior = store.cliques[index]
    size = int(prior["row_count"])
    lower = np.zeros((size, size))
    lower[np.tril_indices(size)] = queries.read_prior(store.views()[0], index)["update"]
    rows: Floats = (
        lower.T if prior["is_root_form"] else information_roots(lower + np.tril(lower, -1).T)[0]
    )
    return rows


def key_of(store: Store, slot: int) -> Keys:
    number, label = map(int, store.labels[slot])
    return store.numbered_families[number][label]


def step_places(store: Store, slots: Indices) -> Indices:
    """Where the variables' unknowns are in `numbers`."""
    places = np.empty(store.variables["dim"][slots].sum(), np.int32)
    queries.list_unknowns(store.views()[0], slots, places)
    return places


def block_columns(store: Store, slots: list[int], start: int, count: int) -> Floats:
    blocks = store.variables["block"][slots][:, np.newaxis]
    columns: Floats = store.numbers[blocks + np.arange(start, start + count)]
    return columns


def add_variables(
    graph: Graph, store: Store, family: LiveFamily, slots: list[int], values: Floats
) -> None:
    keys = Keys(family.family, store.labels[slots, 1])
    table = graph.table_for(family.family)
    rows = table.include(keys.ids)
    table.values[rows] = values
    table.flags[rows] |= HAS_VALUE
    for component, is_held in enumerate(
        block_columns(store, slots, family.holds, family.space.dim).T == FIXED
    ):
        if is_held.any():
            graph.fix(keys[is_held], [component])


def factors_of(
    store: Store, group: LiveGroup, slots: NDArray[Any], has_constraints: bool
) -> Factors:
    rows = store.factors["row"][slots]
    ids = (store.labels[members, 1][:, np.newaxis] for members in group.members[rows].T)
    columns: Columns[NDArray[Any]] = group.columns().map(lambda column: column[rows])
    columns = columns.with_arguments(group.form.residual.variable_slots, ids)
    form = group.form
    if group.is_equality and has_constraints:
        form = form._replace(constraint="==")
        columns.noise = np.ones_like(columns.noise)
    return Factors(form, group.arguments, (len(rows),), columns)


def points_graph(
    store: Store,
    variables: list[int],
    factors: list[int],
    *,
    has_constraints: bool = False,
) -> tuple[Graph, Indices, Indices]:
    """The graph at the points of linearisation, without priors, and the slots in its own order.

    Unless it `has_constraints`, equalities are ordinary stiff factors, and bounds are left out.
    """
    graph = Graph()
    variable_order = []
    factor_order = []
    slots = np.array(variables, np.int32)
    listed = np.array(factors, np.int32)
    for family in store.families.values():
        if own := slots[store.variables["family"][slots] == family.number].tolist():
            add_variables(
                graph, store, family, own, block_columns(store, own, 0, family.space.size)
            )
            if family.is_bounded and has_constraints:
                graph.bound(family.family[store.labels[own, 1]], *store.bounds_of(family, own))
            variable_order += own
    for group in store.groups.values():
        if own := listed[store.factors["group"][listed] == group.number].tolist():
            graph.add(factors_of(store, group, np.array(own), has_constraints))
            factor_order += own
    return graph, np.array(variable_order, np.int32), np.array(factor_order, np.int32)


def _add_priors(
    graph: Graph, store: Store, priors: Indices, slots: Indices, *, is_map: bool = False
) -> None:
    problem = Problem.of(graph, takes_constraints=True)
    families = list(store.families.values())
    number = np.empty(len(store.variables), np.int32)
    number[slots] = np.arange(len(slots))
    for index in priors.tolist():
        given = lists_of(store, index)[1]
        rows = prior_rows(store, index)
        sizes = tuple(store.variables["dim"][given].tolist())
        first = 0
        for slot, dim in zip(given.tolist(), sizes, strict=True):
            family = families[store.variables["family"][slot]]
            if family.in_world_axes and not problem.families[family.family.name].in_world_axes:
                rows[:, first : first + dim] @= _body_to_world(store, family, slot)
            first += dim
        blocks = Blocks(number[given][np.newaxis], sizes, rows[np.newaxis])
        for factors in as_factors(problem, blocks, is_map=is_map):
            graph.add(factors)


def _body_to_world(store: Store, family: LiveFamily, slot: int) -> Floats:
    point = block_columns(store, [slot], 0, family.space.size)
    change: Floats = np.linalg.inv(world_to_body(family.space, point)[0])
    return change


def _plain_prior(store: Store, index: int) -> Factors:
    """Not relative to any pose, so that it keeps the faintest anchor; and with no row that is only
    rounding, which a test of rank would take for a measurement."""
    families = list(store.families.values())
    rows = prior_rows(store, index)
    diagonal = queries.read_prior(store.views()[0], index)["diagonal"][:-1]
    rows[(rows[:, :-1] ** 2 <= ROUNDED_ROW * diagonal).all(axis=1)] = 0
    given = lists_of(store, index)[1].tolist()
    origins = []
    first = 0
    for slot in given:
        family = families[store.variables["family"][slot]]
        origins.append(block_columns(store, [slot], 0, family.space.size)[0])
        if family.in_world_axes:
            rows[:, first : first + family.space.dim] @= _body_to_world(store, family, slot)
        first += family.space.dim
    return dense_factors([key_of(store, slot) for slot in given], np.concatenate(origins), rows)


def _factors_and_priors(store: Store, variables: list[int]) -> tuple[list[int], Indices]:
    """Of these variables' trees."""
    cliques = walk(store, variables)
    factors = [slot for index in cliques.tolist() for slot in lists_of(store, index)[2].tolist()]
    factors.sort(key=store.factors["serial"].item)
    return factors, priors_among(store, cliques)


def _without_priors(store: Store, has_constraints: bool) -> tuple[Graph, Indices, Indices]:
    """The graph, its variables' slots, and the priors that it lacks."""
    variables = live_variables(store).tolist()
    factors, priors = _factors_and_priors(store, variables)
    graph, slots, _ = points_graph(store, variables, factors, has_constraints=has_constraints)
    return graph, slots, priors


def graph_at_estimates(store: Store, *, has_constraints: bool = False) -> Graph:
    graph, slots, priors = _without_priors(store, has_constraints)
    _add_priors(graph, store, priors, slots)
    _move_to_estimates(graph, store, slots)
    return graph


def graph_as_staged(staging: Staging) -> tuple[Graph, Indices]:
    """What an update starts from, with the slot of each of its variables."""
    store = staging.store
    variables = live_variables(store).tolist()
    factors, priors = _factors_and_priors(store, variables)
    removed = set(staging.removed)
    factors = [slot for slot in factors if slot not in removed] + list(staging.added.values())
    graph, slots, _ = points_graph(store, variables + list(staging.created), factors)
    _add_priors(graph, store, priors, slots, is_map=True)
    _move_to_estimates(graph, store, slots)
    for slot in staging.placed:
        family = store.families[(key := key_of(store, slot)).family.name]
        guess = block_columns(store, [slot], family.guess, family.space.size)[0]
        graph.set(key, family.space.from_rows(guess))
    return graph, slots


def graph_as_linearized(store: Store) -> Graph:
    """For a diagnosis."""
    graph, _, priors = _without_priors(store, False)
    for index in priors.tolist():
        graph.add(_plain_prior(store, index))
    return graph


def costs_of(store: Store, group: LiveGroup, slots: Indices) -> Floats:
    """Of some of a group's factors, at the estimates."""
    rows = store.factors["row"][slots]
    costs = np.empty((len(group.data), 1))
    ports = [*group.ports(store.numbers, at_estimates=True), Port(costs)]
    Launch().add(group.form.kernel("cost"), ports, rows).run()
    return costs.take(rows)


def cost(store: Store) -> float:
    """At the estimates, summed so that the order of the slots does not matter."""
    indices = walk(store, live_variables(store).tolist())
    cliques = store.cliques[indices]
    starts = cliques["lists"] + cliques["frontal_count"] + cliques["separator_count"]
    slots = store.ints[spans_of(starts, cliques["factor_count"])]
    terms = [queries.prior_costs(*store.views(), priors_among(store, indices))]
    for group in store.groups.values():
        if not group.is_equality:
            terms += costs_of(
                store, group, slots[store.factors["group"][slots] == group.number]
            ).tolist()
    return max(0.0, math.fsum(terms)) if all(term < 1e290 for term in terms) else math.inf


def _move_to_estimates(graph: Graph, store: Store, slots: Indices) -> None:
    for family in store.families.values():
        if own := slots[store.variables["family"][slots] == family.number].tolist():
            graph.tables[family.family.name].values[: len(own)] = estimates(store, family, own)


def evaluate_at_estimates(
    store: Store, factors: list[int], evaluate: Callable[[Batch, Floats], NDArray[Any]]
) -> NDArray[Any]:
    """What a function of a batch and its problem's values gives for each of these factors."""
    listed = np.array(factors, np.int32)
    parts = []
    places = []
    for group in store.groups.values():
        if (is_own := store.factors["group"][listed] == group.number).any():
            members = np.unique(group.members[store.factors["row"][listed[is_own]]])
            graph, slots, _ = points_graph(store, members.tolist(), listed[is_own].tolist())
            _move_to_estimates(graph, store, slots)
            problem = Problem.of(graph)
            parts.append(evaluate(problem.batches[0], problem.values))
            places.append(np.flatnonzero(is_own))
    if len({part.shape[1:] for part in parts}) > 1:
        raise ShapeError("These factors were replaced by kinds whose residuals differ in length.")
    return np.concatenate(parts)[np.concatenate(places).argsort()] if parts else np.empty((0, 1))
