"""A smoother as a graph, arrays and plain numbers, none of which depend on the machine.

Only the tree's shape and its priors are kept. The rest is computed again, to the same bits.
"""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core import table
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.core.rebuild import factors_from
from factree.errors import FormatError
from factree.incremental import queries, snapshot, symmetry, world_motion
from factree.incremental.engine import Engine
from factree.incremental.kinds import LiveGroup
from factree.incremental.layout import (
    AT_BOUND,
    DEGREE,
    FIXED,
    IS_DUE,
    IS_WAITING,
    MALFORMED,
    OK,
    UNMEASURED,
)
from factree.incremental.memory import Memory
from factree.incremental.settings import Settings
from factree.incremental.staging import Staging
from factree.incremental.store import AT, Store
from factree.incremental.tree_restoration import restore_tree
from factree.incremental.window import IdRuns
from factree.runtime.arrays import NONE, Floats, Indices
from factree.symbolic.ranges import spans_of

Arrays = dict[str, NDArray[Any]]

_FIRST_DEFAULT_THRESHOLD = 0.1


def _places(store: Store, slots: Indices) -> dict[str, NDArray[Any]]:
    """Where each saved part of these variables' blocks is in `numbers`."""
    families = list(store.families.values())
    own = store.variables[slots]
    parts = {
        "steps": ("step", 2 * own["dim"]),  # and the propagated ones
        "applied_steps": ("applied", own["dim"]),
        "verified_steps": ("verified", own["dim"]),
        "holds": ("holds", own["dim"]),
        "information": ("information", own["dim"]),
        "estimates": ("estimate", own["size"]),
        "guesses": ("guess", own["size"]),
    }
    places = {"is_waiting": own["block"] + IS_WAITING, "degrees": own["block"] + DEGREE}
    for name, (field, lengths) in parts.items():
        offsets = np.array([getattr(family, field) for family in families], np.int32)
        places[name] = spans_of(own["block"] + offsets[own["family"]], lengths)
    return places


def _tree_arrays(store: Store, cliques: Indices, places: list[Indices]) -> Arrays:
    """`places` renumbers variables, factors and cliques."""
    lists = [snapshot.lists_of(store, index) for index in cliques.tolist()]
    entries = [
        place[part]
        for parts in lists
        for place, part in zip((places[0], *places), parts, strict=True)
    ]
    priors = snapshot.priors_among(store, cliques)
    numbers = [queries.read_prior(store.views()[0], index).values() for index in priors.tolist()]
    return {
        "clique_sizes": np.array([list(map(len, parts)) for parts in lists], np.int32).reshape(
            -1, 4
        ),
        "clique_lists": np.concatenate([np.empty(0, np.int32), *entries]),
        "priors": np.concatenate([np.empty(0), *(part for parts in numbers for part in parts)]),
        "prior_redundancies": store.cliques["redundancy"][priors],
        "prior_source_forms": store.cliques["source_is_root_form"][priors] != 0,
    }


def _equalities(store: Store, factors: Indices) -> list[tuple[LiveGroup, Indices]]:
    """The rows of those among these factors."""
    records = store.factors[factors]
    groups = (group for group in store.groups.values() if group.is_equality)
    return [(group, records["row"][records["group"] == group.number]) for group in groups]


def _restore_weights(store: Store, factors: Indices, weights: Floats) -> None:
    _require(np.isfinite(weights) & (weights > 0))
    for group, rows in _equalities(store, factors):
        own, weights = np.split(weights, [len(rows) * group.form.residual.size])
        group.columns().noise[rows] = own.reshape(len(rows), group.form.residual.size)


def freeze(engine: Engine) -> tuple[Graph, Arrays, dict[str, Any]]:
    """Variables are named by their place in the graph's families, and factors in its kinds."""
    store = engine.store
    order = list(engine.order)
    graph, variables, factors = snapshot.points_graph(
        store, order, list(engine.slot_of_serial.values()), has_constraints=True
    )
    cliques = snapshot.walk(store, order)
    pools = store.variables, store.factors, store.cliques
    places = [np.zeros(len(pool), np.int32) for pool in pools]
    for place, slots in zip(places, (variables, factors, cliques), strict=True):
        place[slots] = np.arange(len(slots))
    stamps = list(map(engine.window.stamp_of, order)) if engine.window else []
    arrays = {
        "creation_order": places[0][order],
        "due": places[0][store.due[: store.counters[AT.due]]],
        "stamps": np.array(stamps, np.float64),
        "weights": np.concatenate(
            [
                np.empty(0),
                *(g.columns().noise[rows].ravel() for g, rows in _equalities(store, factors)),
            ]
        ),
        "serials": store.factors["serial"][factors],
        **{name: store.numbers[at] for name, at in _places(store, variables).items()},
        **_tree_arrays(store, cliques, places),
    }
    gauge = store.gauge
    numbers = {
        "settings": dataclasses.asdict(engine.settings),
        "state": dataclasses.asdict(engine.memory),
        "lineage": engine.lineage,
        "newest": engine.window.newest if engine.window else 0.0,
        "families": [
            [name, live.in_world_axes]
            for name, live in store.families.items()
            if name in graph.tables
        ],
        "departed": {name: list(runs.bounds) for name, runs in engine.departed.items()},
        "gauge": gauge and {**vars(gauge), "axes": gauge.axes.tolist()},
    }
    return graph, arrays, numbers


def _require(holds: Any) -> None:
    if not np.all(holds):
        raise FormatError("The saved smoother is damaged: its tree does not fit its graph.")


def _stage_graph(
    engine: Engine, problem: Problem, arrays: Arrays, numbers: dict[str, Any]
) -> tuple[Indices, Indices]:
    """Returns the slots of the problem's variables and of its factors."""
    store = engine.store
    order = arrays["creation_order"]
    _require(np.array_equal(np.sort(order), np.arange(len(problem.flags))))
    for name, in_world_axes in numbers["families"]:
        store.family_for(problem.families[name].table.family).in_world_axes = bool(in_world_axes)
    staging = Staging(store, {})
    starts = problem.first_numbers if problem.families else order
    staging.set_values(
        {
            (key.family, key.ids.item()): problem.values[start : start + key.family.space.size]
            for key, start in zip(problem.keys_of(order), starts[order].tolist(), strict=True)
        }
    )
    slots = np.empty(len(order), np.int32)
    slots[order] = created = list(staging.created)
    for family in problem.families.values():
        is_fixed = problem.flags[family.variables, np.newaxis] & table.FIXED != 0
        holds = store.variables["block"][slots[family.variables], np.newaxis]
        holds = holds + store.family_for(family.table.family).holds + np.arange(family.space.dim)
        store.numbers[holds] = np.where(
            is_fixed if family.held is None else is_fixed | family.held, FIXED, 0
        )
        if family.bounds:
            live = store.family_for(family.table.family)
            store.has_bounds = live.is_bounded = True
            lower = holds - live.holds + live.lower
            store.numbers[lower], store.numbers[lower + family.space.dim] = family.bounds
    serials = arrays["serials"]
    _require(len(np.unique(serials)) == len(serials) == sum(b.count for b in problem.batches))
    first = 0
    for batch in problem.batches:
        staging.add(factors_from(batch), serials[first : first + batch.count])
        first += batch.count
    engine.order = staging.created
    engine.slot_of_serial = staging.added
    if engine.window:
        engine.window.advance(dict(zip(created, arrays["stamps"].tolist(), strict=True)), [])
        engine.window.newest = float(numbers["newest"])
    return slots, np.array(list(staging.added.values()), np.int32)


def _load_tree(engine: Engine, arrays: Arrays, variables: Indices, factors: Indices) -> None:
    store = engine.store
    memory = engine.memory
    sizes = arrays["clique_sizes"].astype(np.int32)
    lists = arrays["clique_lists"]
    _require(sizes.shape[1:] == (4,) and (sizes >= 0).all() and sizes.sum() == len(lists))
    kinds = np.tile([0, 0, 1, 2], len(sizes)).repeat(sizes.ravel())
    owners = np.arange(len(sizes)).repeat(sizes.sum(axis=1))
    _require((lists >= 0) & (lists < np.choose(kinds, [len(variables), len(factors), owners])))
    lists = lists.astype(np.int32)
    lists[kinds == 0] = variables[lists[kinds == 0]]
    lists[kinds == 1] = factors[lists[kinds == 1]]
    priors = np.ascontiguousarray(arrays["priors"], np.float64)
    has_sources = "prior_source_forms" in arrays
    traits = np.zeros((np.count_nonzero(sizes[:, 0] + sizes[:, 2] == 0), 2), np.int64)
    if has_sources:
        traits[:, 0] = arrays["prior_redundancies"]
        traits[:, 1] = arrays["prior_source_forms"] != 0
    while True:
        store.clear_tree()
        store.counters[AT.is_root_form] = memory.is_root_form
        store.measures[AT.least_pivot] = memory.least_pivot
        status = restore_tree(
            *store.views(), (sizes, lists, factors), (priors, traits), has_sources
        )
        if status == OK:
            break
        _require(status != MALFORMED)
        store.make_room(status)
    is_root = store.cliques["parent"][: len(sizes)] == NONE
    _require(not sizes[is_root, 1].any())
    _require(sizes[:, 0].sum() == len(variables) and sizes[:, 2].sum() == len(factors))


def _restore_gauge(store: Store, described: dict[str, Any]) -> None:
    gauge = store.gauge = symmetry.Gauge()
    gauge.roles = {str(name): int(role) for name, role in described["roles"].items()}
    gauge.axes = np.array(described["axes"], np.float64).reshape(-1, 3)
    gauge.has_scale = bool(described["has_scale"])
    _require(len(gauge.axes) <= 3 and np.isfinite(gauge.axes).all())
    for name, live in store.families.items():
        _require(gauge.roles.get(name, world_motion.STAYS) in world_motion.roles_of(live.space))


def _from_version_1(numbers: dict[str, Any]) -> dict[str, Any]:
    """It had a default threshold, and other names for what it remembered."""
    settings = dict(numbers["settings"])
    memory = numbers["memory"]
    if settings["relinearize_threshold"] == _FIRST_DEFAULT_THRESHOLD:
        settings["relinearize_threshold"] = None
    state = Memory(
        serial=memory["serial"],
        step=memory["step"],
        updates_since_due=settings["relinearize_every"],
        fill_per_factor=memory["fill_per_factor"],
        is_root_form=settings["linear_solver"] == "qr",
    )
    unknown = {"roles": {}, "axes": np.eye(3), "has_scale": False}
    return numbers | {
        "settings": settings,
        "state": dataclasses.asdict(state),
        "departed": {},
        "gauge": unknown if memory["has_priors"] else None,
    }


def _complete_version_1(engine: Engine, variables: Indices) -> Indices:
    """Its estimates were always a whole step away. Returns the variables that wait."""
    store = engine.store
    places = _places(store, variables)
    is_waiting = store.numbers[places["is_waiting"]] != 0
    dims = store.variables["dim"][variables]
    steps = store.numbers[snapshot.step_places(store, variables)]
    store.numbers[places["applied_steps"]] = np.where(is_waiting.repeat(dims), 0.0, steps)
    queries.complete_variables(store.views()[0], variables)
    return variables.compress(is_waiting)


def thaw(graph: Graph, arrays: Arrays, numbers: dict[str, Any]) -> Engine:
    is_version_1 = "state" not in numbers
    numbers = _from_version_1(numbers) if is_version_1 else numbers
    engine = Engine(Settings(**numbers["settings"]))
    engine.lineage = numbers["lineage"]
    store = engine.store
    state = {"information": {}} | numbers["state"]  # which older files lack
    engine.memory = Memory(
        **{name: type(usual)(state[name]) for name, usual in vars(Memory()).items()}
    )
    engine.departed |= {name: IdRuns(map(int, runs)) for name, runs in numbers["departed"].items()}
    variables, factors = _stage_graph(
        engine, Problem.of(graph, takes_constraints=True), arrays, numbers
    )
    _restore_weights(store, factors, arrays.get("weights", np.empty(0)))
    if numbers["gauge"]:
        _restore_gauge(store, numbers["gauge"])
    places = _places(store, variables)
    arrays = {"degrees": np.zeros(len(variables))} | arrays  # which older files lack
    for name in ("steps", "is_waiting") if is_version_1 else places:
        _require(arrays[name].shape == places[name].shape)
        _require(
            np.isin(arrays[name], (0, FIXED, AT_BOUND, UNMEASURED))
            if name == "holds"
            else np.isfinite(arrays[name])
        )
        store.numbers[places[name]] = arrays[name]
    _load_tree(engine, arrays, variables, factors)
    due = variables[arrays["due"]]
    _require(len(np.unique(due)) == len(due))
    if is_version_1:
        due = np.union1d(due, _complete_version_1(engine, variables))
    store.numbers[store.variables["block"][due] + IS_DUE] = 1.0
    store.due[: len(due)] = due
    store.counters[AT.due] = len(due)
    return engine
