"""A graph as arrays and a description of them, and back, with every number checked on the way."""

from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from factree.core.anchors import is_pose
from factree.core.columns import Columns
from factree.core.dense_factor import DenseResidual, dense_residual
from factree.core.factor import MOST_FACTORS, Factors, Origin
from factree.core.graph import Graph
from factree.core.grid import Grid, GridSpace
from factree.core.hypotheses import plain_batches
from factree.core.mixture import Component, MixtureKind, mixture_kind
from factree.core.problem import Batch, Problem
from factree.core.rebuild import factors_from
from factree.core.residual import Form, Relation, Residual
from factree.core.switch import switch_kind
from factree.core.table import FIXED, HAS_VALUE
from factree.core.tracing import require_one_trace_each
from factree.core.variables import Variables
from factree.core.wrapping import WrappingKind
from factree.errors import FormatError
from factree.io.archive.catalog import Catalog, name_of, space_name
from factree.io.archive.checks import check_records, check_source
from factree.io.archive.container import require
from factree.io.archive.grids import (
    describe_grids,
    grids_of,
    require_compiled_constants,
    restore_grids,
)
from factree.io.archive.samples import sample_inputs, sample_residuals
from factree.io.archive.source import describe_source, restore_source

Arrays = dict[str, NDArray[Any]]


def _describe_residual(residual: Residual, grids: dict[Grid, int]) -> dict[str, Any]:
    require_compiled_constants(residual)
    kind = residual.kind
    entry: dict[str, Any] = {
        "kind": name_of(kind),
        "arguments": residual.names,
        "types": [
            {"grid": grids[space.grid]} if isinstance(space, GridSpace) else space_name(space)
            for space in residual.spaces
        ],
    }
    if isinstance(kind, WrappingKind):
        entry["wrapped"] = [
            _describe_residual(plain, grids) | {"variables": plain.variable_slots}
            for plain in kind.wrapped
        ]
    if isinstance(kind, MixtureKind):
        entry["components"] = [component[1:] for component in kind.components]
    return entry


def _restore_residual(
    entry: dict[str, Any], variable_slots: list[int], catalog: Catalog, grids: list[Grid]
) -> Residual:
    if "wrapped" in entry:
        wrapped = [
            _restore_residual(own, own["variables"], catalog, grids) for own in entry["wrapped"]
        ]
        if "components" not in entry:
            return switch_kind(*wrapped).residual
        components = (
            Component(plain, bool(is_diagonal), tuple(slots))
            for plain, (is_diagonal, slots) in zip(wrapped, entry["components"], strict=True)
        )
        return mixture_kind(tuple(components)).residual
    kind = catalog.find(entry["kind"])
    spaces = tuple(
        GridSpace(grids[name["grid"]]) if isinstance(name, dict) else catalog.space(name)
        for name in entry["types"]
    )
    is_variable = tuple(slot in variable_slots for slot in range(len(spaces)))
    try:
        residual: Residual = kind.residual_for(entry["arguments"], spaces, is_variable)
    except Exception as error:
        raise _not_the_same(kind.name, str(error)) from error
    require_compiled_constants(residual)
    return residual


def _not_the_same(name: str, why: str) -> FormatError:
    return FormatError(f"The factor {name} that was passed is not the one that was saved: {why}")


def _describe_factors(
    problem: Problem, batch: Batch, prefix: str, arrays: Arrays, grids: dict[Grid, int]
) -> dict[str, Any]:
    factors = factors_from(batch)
    residual = batch.form.residual
    if residual.calls_python:
        raise FormatError(f"{residual.name} has traced=False, so its factors cannot be saved.")
    arrays |= {f"{prefix}.column{k}": column for k, column in enumerate(factors.columns)}
    arrays[f"{prefix}.removed"] = (
        batch.group.is_removed().nonzero()[0]
        if batch.group.removed is not None
        else np.empty(0, np.intp)
    )
    entry = {
        "count": batch.count,
        "columns": len(list(factors.columns)),
        "families": [family and family.name for family in factors.families],
        "origin": factors.origin,
        "size": residual.size,
    }
    if isinstance(residual, DenseResidual):
        return entry | {"kind": None, "is_relative": residual.is_relative}
    with np.errstate(all="ignore"):
        inputs = arrays[f"{prefix}.sample_inputs"] = sample_inputs(problem, batch)
    arrays[f"{prefix}.sample_residuals"] = sample_residuals(residual, inputs)
    return entry | {
        **_describe_residual(residual, grids),
        "diagonal_noise": batch.form.diagonal_noise,
        "loss": batch.form.loss and name_of(batch.form.loss),
        "constraint": batch.form.constraint,
    }


def describe_graph(graph: Graph, arrays: Arrays) -> dict[str, Any]:
    """Adds the graph's arrays to `arrays`."""
    problem = Problem.of(graph, with_removed=True, takes_constraints=True)
    families = []
    for number, (name, family) in enumerate(problem.families.items()):
        held = (
            np.zeros((family.count, family.space.dim), np.bool_)
            if family.held is None
            else family.held
        )
        flags = problem.flags[family.variables]
        arrays[f"family{number}.ids"] = family.table.ids[: family.count]
        arrays[f"family{number}.values"] = family.rows_in(problem.values)
        arrays[f"family{number}.has_value"] = flags & HAS_VALUE != 0
        arrays[f"family{number}.held"] = held | (flags & FIXED != 0)[:, np.newaxis]
        if family.bounds is not None:
            arrays[f"family{number}.lower"] = family.bounds.lower
            arrays[f"family{number}.upper"] = family.bounds.upper
        families.append({"name": name, "type": space_name(family.space)})
    residuals = {batch.form.residual for batch in plain_batches(problem.batches)}
    require_one_trace_each(residuals)
    kinds = {residual.kind for residual in residuals}
    if len(set(map(name_of, kinds))) < len(kinds):
        raise FormatError(
            "Two kinds of factor have one name, so they could not be told apart on loading."
        )
    grids = grids_of(batch.form.residual for batch in problem.batches)
    return {
        "families": families,
        "grids": describe_grids(grids, arrays),
        "factors": [
            _describe_factors(problem, batch, f"factors{k}", arrays, grids)
            for k, batch in enumerate(problem.batches)
        ],
        "notes": graph.notes,
        "provisional_anchors": [[k.family.name, k.label] for k in graph.provisional_anchors],
        "declared_anchors": [[k.family.name, k.label] for k in graph.declared_anchors],
        "source": describe_source(graph.source, graph, arrays),
    }


def _restore_form(
    entry: dict[str, Any],
    families: tuple[Variables | None, ...],
    prefix: str,
    arrays: Arrays,
    catalog: Catalog,
    grids: list[Grid],
) -> Form:
    if entry["kind"] is None:
        spaces = tuple(family.space for family in families if family)
        return Form(
            dense_residual(spaces, int(entry["size"]), bool(entry["is_relative"])), True, None
        )
    residual = _restore_residual(entry, [k for k, f in enumerate(families) if f], catalog, grids)
    saved = arrays[f"{prefix}.sample_residuals"]
    found = sample_residuals(residual, arrays[f"{prefix}.sample_inputs"])
    if found.shape != saved.shape or not np.allclose(
        found, saved, 1e-9, 1e-12 * abs(np.nan_to_num(saved)).max(), True
    ):
        raise _not_the_same(
            residual.name, f"it gives {found[0].tolist()} where that gave {saved[0].tolist()}."
        )
    return Form(
        residual,
        bool(entry["diagonal_noise"]),
        None if entry["loss"] is None else catalog.find(entry["loss"]),
        entry.get("constraint"),
    )


def _damaged(residual: Residual) -> FormatError:
    return FormatError(f"Its {residual.name} factors are damaged.")


def _require_shapes(factors: Factors) -> None:
    """Compiled code reads these columns with no checks of its own."""
    residual = factors.form.residual
    size = factors.form.residual.size
    noise = (
        1
        if not residual.has_function
        else size
        if factors.form.diagonal_noise
        else size * (size + 1) // 2
    )
    wanted = [(np.float64, space.size) for space in residual.spaces] + [
        (np.float64, noise),
        (np.float64, 1),
    ]
    slots = [slot for slot, family in enumerate(factors.families) if family]
    fits = slots == residual.variable_slots and len(factors.families) == len(residual.spaces)
    for slot, (column, (kind, width)) in enumerate(
        zip(factors.columns.inputs, wanted, strict=False)
    ):
        family = factors.families[slot] if slot in slots else None
        fits &= column.dtype == (np.uint64 if family else kind) and column.shape[1:] == (
            1 if family else width,
        )
        fits &= (family is None or family.space == residual.spaces[slot]) and bool(
            np.isfinite(column).all()
        )
    if (form := factors.form).constraint is not None:
        fits &= form.constraint in get_args(Relation) and form.diagonal_noise and not form.loss
        fits &= bool((factors.columns.noise == 1).all())
    fits &= (factors.columns.line is not None) == bool(factors.origin)
    fits &= all(column.ndim == 2 and column.size for column in factors.columns)
    if not (
        fits
        and 0 < len(factors) <= MOST_FACTORS
        and all(len(c) in (1, len(factors)) for c in factors.columns)
    ):
        raise _damaged(residual)


def restore_graph(description: dict[str, Any], arrays: Arrays, catalog: Catalog) -> Graph:
    graph = Graph()
    for number, entry in enumerate(description["families"]):
        ids, values, has_value, held = (
            arrays[f"family{number}.{name}"] for name in ("ids", "values", "has_value", "held")
        )
        family = Variables(entry["name"], catalog.space(entry["type"]))
        keys = family[ids]
        space = family.space
        graph.table_for(family).include(keys.ids.ravel())
        graph.set(keys[has_value], space.from_rows(values[has_value].reshape(-1, space.size)))
        graph.fix(keys[held.all(axis=1)])
        for component, is_held in enumerate((held & ~held.all(axis=1, keepdims=True)).T):
            if is_held.any():
                graph.fix(keys[is_held], [component])
        if f"family{number}.lower" in arrays or f"family{number}.upper" in arrays:
            graph.bound(keys, arrays[f"family{number}.lower"], arrays[f"family{number}.upper"])
    grids = restore_grids(description.get("grids", []), arrays)
    for number, entry in enumerate(description["factors"]):
        prefix = f"factors{number}"
        families = tuple(name and graph.variables[name] for name in entry["families"])
        columns = [
            np.ascontiguousarray(arrays[f"{prefix}.column{k}"]) for k in range(entry["columns"])
        ]
        form = _restore_form(entry, families, prefix, arrays, catalog, grids)
        try:
            named = Columns.from_stored(columns, len(families))
        except ValueError:  # there are too few
            raise _damaged(form.residual) from None
        factors = Factors(
            form,
            families,
            (int(entry["count"]),),
            named,
            entry["origin"] and Origin(*entry["origin"]),
        )
        _require_shapes(factors)
        handle = graph.add(factors)
        if len(removed := arrays[f"{prefix}.removed"]):
            graph.remove(handle[removed])
    graph.provisional_anchors, graph.declared_anchors = (
        [graph.variables[name][int(label)] for name, label in description.get(entry, [])]
        for entry in ("provisional_anchors", "declared_anchors")
    )
    require(all(is_pose(pose.family) for pose in graph.provisional_anchors), "an anchor")
    graph.notes = list(description["notes"])
    graph.source = restore_source(description["source"], graph, arrays)
    require(all(isinstance(note, str) for note in graph.notes), "a note")
    check_source(graph.source)
    for batch in Problem.of(graph, with_removed=True, takes_constraints=True).batches:
        check_records(batch)
    return graph
