"""A smoother as a graph, arrays and plain numbers, none of which depend on the machine.

Only the tree's shape and its priors are kept. The rest is computed again, to the same bits.
"""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.elimination.graph import NONE, Indices
from factree.elimination.ranges import spans_of
from factree.errors import FormatError, InvalidValueError
from factree.incremental import detach, queries, snapshot, state
from factree.incremental.cliques import compute, make_room
from factree.incremental.smoother import Smoother
from factree.incremental.staging import Staging
from factree.incremental.state import (
    IS_DUE,
    IS_WAITING,
    MALFORMED,
    OK,
    Tree,
    Work,
    children,
    factors_at,
    members,
    separator,
)
from factree.incremental.store import COUNTER
from factree.jit.kernel import inline, kernel
from factree.jit.spans import spans, wide, window
from factree.linear.front import Floats
from factree.model.graph import Graph
from factree.model.problem import Problem
from factree.model.rebuild import factors_from
from factree.model.table import FIXED

Arrays = dict[str, NDArray[Any]]


def freeze(smoother: Smoother) -> tuple[Graph, Arrays, dict[str, Any]]:
    """Variables are named by their place in the graph's families, and factors in its kinds."""
    if not smoother.changes.is_empty():
        raise InvalidValueError("The smoother has changes that wait. Call update() first.")
    engine, store = smoother.engine, smoother.engine.store
    graph, variables, factors = snapshot.points_graph(
        store, list(engine.order), list(engine.slot_of_serial.values())
    )
    cliques = snapshot.walk(store, list(engine.order))
    places = [
        np.zeros(len(pool), np.int32) for pool in (store.variables, store.factors, store.cliques)
    ]
    for place, slots in zip(places, (variables, factors, cliques), strict=True):
        place[slots] = np.arange(len(slots))
    lists = [snapshot.lists_of(store, index) for index in cliques.tolist()]
    entries = [
        place[part]
        for parts in lists
        for place, part in zip((places[0], *places), parts, strict=True)
    ]
    own, priors = store.variables[variables], cliques[store.cliques["frontal_count"][cliques] == 0]
    arrays = {
        "creation_order": places[0][list(engine.order)],
        "is_waiting": store.numbers[own["block"] + IS_WAITING] != 0,
        "steps": store.numbers[spans_of(own["block"] + own["size"], 2 * own["dim"])],
        "due": places[0][store.due[: store.counters[COUNTER["due"]]]],
        "stamps": np.array(
            [engine.window.stamp_of(slot) for slot in engine.order] if engine.window else [],
            np.float64,
        ),
        "serials": store.factors["serial"][factors],
        "clique_sizes": np.array([list(map(len, parts)) for parts in lists], np.int32).reshape(
            -1, 4
        ),
        "clique_lists": np.concatenate([np.empty(0, np.int32), *entries]),
        "priors": np.concatenate(
            [np.empty(0), *(snapshot.prior_numbers(store, k) for k in priors.tolist())]
        ),
    }
    numbers = {
        "settings": dataclasses.asdict(engine.settings),
        "memory": dict(engine.memory),
        "lineage": smoother.lineage,
        "newest": engine.window.newest if engine.window else 0.0,
        "families": [
            [name, live.shifts] for name, live in store.families.items() if name in graph.tables
        ],
    }
    return graph, arrays, numbers


@inline
def _all_marked(t: Tree, variables: Indices, mark: int) -> bool:
    found = True
    for k in range(len(variables)):
        found &= t.variables[variables[k]].local == mark
    return found


@inline
def _is_sound(t: Tree, index: int, mark: int) -> bool:
    """Whether a clique has all that its factors and children need, and nothing of another's."""
    clique, sound = t.cliques[index], True
    own = window(t.ints, clique.lists, clique.frontal_count + clique.separator_count)
    for k in range(len(own)):
        variable = t.variables[own[k]]
        sound &= variable.clique == NONE and variable.local != mark
        variable.local = mark
    for k in range(clique.factor_count):
        factor = t.factors[factors_at(t, clique)[k]]
        sound &= factor.clique == NONE and _all_marked(t, members(t, factor), mark)
        factor.clique = index
    for k in range(clique.child_count):
        child = t.cliques[children(t, clique)[k]]
        sound &= child.parent == NONE and _all_marked(t, separator(t, child), mark)
        child.parent = index
    return sound and (clique.frontal_count > 0 or clique.factor_count + clique.child_count == 0)


@kernel
def _plant(
    t: Tree, w: Work, sizes: Indices, lists: Indices, priors: Floats, factors: Indices
) -> int:
    """Make the cliques in an empty tree, where the k-th gets the index k. Returns a status."""
    t, w, sizes, lists, priors, factors = spans((t, w, sizes, lists, priors, factors))
    c, at, prior_at = t.counters[0], 0, 0
    c.now, c.status = c.now + 1, OK
    if not detach.linearize_factors(t, factors):
        return MALFORMED
    for number in range(len(sizes) >> 2):
        first = 4 * number
        counts = (
            wide(sizes[first]),
            wide(sizes[first + 1]),
            wide(sizes[first + 2]),
            wide(sizes[first + 3]),
        )
        if state.new_clique(t, w.fresh, counts) == NONE:
            break
        clique = t.cliques[number]
        for k in range(state.list_size(clique)):
            t.ints[clique.lists + k], at = lists[at], at + 1
        if not _is_sound(t, number, -2 - number):
            return MALFORMED
        if not (compute(t, w, number) if clique.frontal_count else make_room(t, w, clique)):
            break
        state.link(t, number)
        c.panel_entries += state.entries_of(clique)
        if clique.frontal_count == 0:
            size = (clique.row_count * (clique.row_count + 3)) >> 1
            if prior_at + size > len(priors):
                return MALFORMED
            for place in range(clique.numbers, state.diagonal_at(clique)):
                t.reals[place] = 0.0
            queries.copy_prior(t, number, window(priors, prior_at, size), True)
            prior_at += size
    c.fresh = 0
    return wide(c.status)


def _require(holds: Any) -> None:
    if not np.all(holds):
        raise FormatError("The saved smoother is damaged: its tree does not fit its graph.")


def _stage_graph(
    smoother: Smoother, problem: Problem, arrays: Arrays, numbers: dict[str, Any]
) -> tuple[Indices, Indices]:
    """Returns the slots of the problem's variables and of its factors."""
    engine, store, order = smoother.engine, smoother.engine.store, arrays["creation_order"]
    _require(np.array_equal(np.sort(order), np.arange(len(problem.flags))))
    for name, shifts in numbers["families"]:
        store.family_for(problem.families[name].table.family).shifts = bool(shifts)
    staging, starts = (
        Staging(store, {}, False),
        problem.first_numbers if problem.families else order,
    )
    staging.set_values(
        {
            (key.family, key.ids.item()): problem.values[start : start + key.family.space.size]
            for key, start in zip(problem.keys_of(order), starts[order].tolist(), strict=True)
        }
    )
    slots, first = np.empty(len(order), np.int32), 0
    slots[order] = created = list(staging.created)
    for family in problem.families.values():
        live, own = (
            store.family_for(family.table.family),
            store.variables["block"][slots[family.variables]],
        )
        is_held = (problem.flags[family.variables, np.newaxis] & FIXED != 0) | (
            family.held if family.held is not None else False
        )
        store.numbers[own[:, np.newaxis] + live.holds + np.arange(family.space.dim)] = np.where(
            is_held, np.inf, 0.0
        )
    serials = arrays["serials"]
    _require(
        len(np.unique(serials)) == len(serials) == sum(batch.count for batch in problem.batches)
    )
    for batch in problem.batches:
        staging.add(factors_from(batch), serials[first : first + batch.count])
        first += batch.count
    engine.order, engine.slot_of_serial = staging.created, staging.added
    if engine.window:
        engine.window.advance(dict(zip(created, arrays["stamps"].tolist(), strict=True)), [])
        engine.window.newest = float(numbers["newest"])
    return slots, np.array(list(staging.added.values()), np.int32)


def _plant_tree(smoother: Smoother, arrays: Arrays, variables: Indices, factors: Indices) -> None:
    store, sizes, lists = (
        smoother.engine.store,
        arrays["clique_sizes"].astype(np.int32),
        arrays["clique_lists"],
    )
    _require(sizes.shape[1:] == (4,) and (sizes >= 0).all() and sizes.sum() == len(lists))
    kinds = np.tile([0, 0, 1, 2], len(sizes)).repeat(sizes.ravel())
    owners = np.arange(len(sizes)).repeat(sizes.sum(axis=1))
    _require((lists >= 0) & (lists < np.choose(kinds, [len(variables), len(factors), owners])))
    lists = lists.astype(np.int32)
    lists[kinds == 0], lists[kinds == 1] = variables[lists[kinds == 0]], factors[lists[kinds == 1]]
    priors = np.ascontiguousarray(arrays["priors"], np.float64)
    while (status := _plant(*store.views(), sizes, lists, priors, factors)) != OK:
        _require(status != MALFORMED)
        store.make_room(status)
        store.clear_tree()
    is_root = store.cliques["parent"][: len(sizes)] == NONE
    _require(
        not sizes[is_root, 1].any()
        and sizes[:, 0].sum() == len(variables)
        and sizes[:, 2].sum() == len(factors)
    )


def thaw(graph: Graph, arrays: Arrays, numbers: dict[str, Any]) -> Smoother:
    smoother = Smoother(**numbers["settings"])
    smoother.lineage, store = numbers["lineage"], smoother.engine.store
    smoother.engine.memory = {
        name: type(old)(numbers["memory"][name]) for name, old in smoother.engine.memory.items()
    }
    variables, factors = _stage_graph(smoother, Problem.of(graph), arrays, numbers)
    _plant_tree(smoother, arrays, variables, factors)
    own, due = store.variables[variables], variables[arrays["due"]]
    _require(len(np.unique(due)) == len(due))
    store.numbers[spans_of(own["block"] + own["size"], 2 * own["dim"])] = arrays["steps"]
    store.numbers[own["block"] + IS_WAITING] = arrays["is_waiting"]
    store.numbers[store.variables["block"][due] + IS_DUE] = 1.0
    store.due[: len(due)], store.counters[COUNTER["due"]] = due, len(due)
    return smoother
