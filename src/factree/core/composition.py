"""Adds one graph to another. Variables of the same family and id are one variable."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factree.core.anchors import Anchors, warn
from factree.core.factor import Factors
from factree.core.file_source import JoinableSource
from factree.core.group import Handle
from factree.core.noise import root_matrices
from factree.core.overlap import (
    Overlap,
    colliding_pose,
    common_bounds,
    fixed_components,
    overlaps_of,
)
from factree.core.table import FIXED, HAS_VALUE, VariableTable
from factree.core.variables import Keys
from factree.errors import InvalidValueError, VariableTypeError
from factree.runtime.arrays import NONE, Floats, Mask

if TYPE_CHECKING:
    from factree.core.graph import Graph

_SIX_DIGITS = 2e-5  # how far two writers' roundings of one relative measurement may differ


def _factors_of(graph: "Graph", handle: Handle, offset: int = 0) -> Factors:
    form, families, origin = handle.group.key
    ids = [keys.ids[:, np.newaxis] + np.uint64(offset) for keys in graph.keys_of(handle)]
    columns = handle.group.arrays().map(
        lambda column: column.copy() if len(column) == 1 else column[handle.rows]
    )
    columns = columns.with_arguments(form.residual.variable_slots, ids)
    return Factors(form, families, (len(handle),), columns, origin)


def _add_variables(graph: "Graph", source: VariableTable, offset: int, wins: Mask) -> None:
    """The source's value is taken where it `wins`, or where there is none yet."""
    table = graph.table_for(source.family)
    own = slice(source.count)
    rows = table.include(source.ids[own] + np.uint64(offset))
    takes = (source.flags[own] & HAS_VALUE != 0) & (wins | (table.flags[rows] & HAS_VALUE == 0))
    table.values[rows[takes]] = source.values[own][takes]
    table.flags[rows[takes]] |= HAS_VALUE
    table.hold(rows[source.flags[own] & FIXED != 0], None, True)
    for component, is_held in enumerate(() if source.held is None else source.held[own].T):
        table.hold(rows[is_held], np.array([component]), True)
    if source.bounds:
        table.bound(rows, common_bounds(table, rows, source, own))


def _shifted(other: "Graph", offset: Any) -> "Graph":
    """A copy of its variables and factors, with `offset` added to every id."""
    if not isinstance(offset, int | np.integer) or isinstance(offset, bool):
        raise VariableTypeError(f"An offset of ids must be an integer, not {offset!r:.60}.")
    highest = max((int(t.ids[: t.count].max(initial=0)) for t in other.tables.values()), default=0)
    if not 0 <= int(offset) < 2**64 - highest:
        raise InvalidValueError(
            f"An offset must not be negative, or take an id past 2**64 - 1, as {offset} does."
        )
    offset = int(offset)
    copy = type(other)()
    for table in other.tables.values():
        _add_variables(copy, table, offset, np.ones(table.count, np.bool_))
    for handle in other.factors:
        copy.add(_factors_of(other, handle, offset))
    copy.provisional_anchors, copy.declared_anchors = (
        [pose.family[pose.ids + np.uint64(offset)] for pose in poses]
        for poses in (other.provisional_anchors, other.declared_anchors)
    )
    return copy


def _has_values(graph: "Graph") -> bool:
    return any((table.flags[: table.count] & HAS_VALUE).any() for table in graph.tables.values())


def _are_one_map(graph: "Graph", other: "Graph", overlaps: list[Overlap]) -> bool:
    return any(overlap.agree.any() for overlap in overlaps) or (
        any(len(overlap.keys) for overlap in overlaps)
        and not (_has_values(graph) and _has_values(other))
    )


def _provisional_anchors(
    ours: Anchors, theirs: Anchors, *, is_one_map: bool, trusts_priors: bool
) -> list[Keys]:
    """Those of the two together, in the order in which they prevail."""
    own = [pose for pose in ours.gauges(trusts_priors) if not theirs.holds(pose)]
    added = [pose for pose in theirs.gauges(trusts_priors) if not ours.holds(pose)]
    if len(own) == 1 and (not theirs.places_a_map() or (is_one_map and ours.places_a_map())):
        own = []
    # Parts of one map keep their prior. But a reader fixes a pose in every part, so that yields.
    priors = [pose for pose in own if ours.priors_on(pose)]
    priors += [pose for pose in added if theirs.priors_on(pose)]
    ordered = own + added if ours.places_a_map() else added + own
    if is_one_map and len(priors) == 1:
        return [pose for pose in ordered if pose is not priors[0]]
    return ordered


def _kept_by_assumption(ours: Anchors, theirs: Anchors, provisional: set[Keys]) -> Keys | None:
    """The first anchor that stays beside the other graph's, but might only choose a frame."""
    kept = (
        pose
        for own, other in ((ours, theirs), (theirs, ours))
        if other.has_anchors_besides(provisional)
        for pose in own.sole_poses()
        if pose not in provisional and not other.holds(pose)
    )
    return next(kept, None)


class _Record(NamedTuple):
    row: int
    subject: tuple[Any, ...]  # the kind of factor and its variables
    numbers: Floats  # its data and noise


def _records(graph: "Graph", handle: Handle, other: "Graph") -> Iterator[_Record]:
    """The factors whose variables the other graph has too."""
    for slot, family in enumerate(filter(None, handle.group.key.families)):
        if (table := other.tables.get(family.name)) is None:
            return
        handle = handle[table.find(graph.keys_of(handle)[slot].ids) != NONE]
    if not len(handle):
        return
    form, families, _ = handle.group.key
    columns = _factors_of(graph, handle).columns
    # The same noise is stored as a diagonal or a triangle, according to the rest of its file.
    roots = root_matrices(columns.noise, form.residual.size, is_diagonal=form.diagonal_noise)
    data = [own for own, family in zip(columns.arguments, families, strict=True) if not family]
    data += roots.reshape(len(roots), -1), columns.loss_scale
    numbers = np.hstack([np.broadcast_to(own, (len(handle), own.shape[1])) for own in data])
    ids = zip(*(keys.labels() for keys in graph.keys_of(handle)), strict=True)
    for row, labels, own in zip(handle.rows.tolist(), ids, numbers, strict=True):
        yield _Record(row, (form.residual, form.loss, families, labels), own)


def _remove_repeats(graph: "Graph", other: "Graph") -> list[str]:
    """Robots that meet each write the closure to their own file, and it must count once."""
    read = [handle for handle in other.factors if handle.group.key.origin]
    kinds = {handle.group.key.form.residual for handle in read}
    rivals = [handle for handle in graph.factors if handle.group.key.form.residual in kinds]
    known = defaultdict(list)
    for handle in rivals:
        for record in _records(graph, handle, other):
            known[record.subject].append(record.numbers)
    notes = []
    for handle in read if known else ():
        tolerance = _SIX_DIGITS * (len(handle.group.key.form.residual.dims) > 1)
        rows = [
            row
            for row, subject, numbers in _records(other, handle, graph)
            if any((abs(own - numbers) <= tolerance * abs(own)).all() for own in known[subject])
        ]
        if rows:
            other.remove(Handle(handle.group, np.array(rows)))
            origin = handle.group.key.origin
            notes.append(
                f"{len(rows):,} {handle.name} records of {origin and origin.path} were there "
                "already, and count once."
            )
    return notes


def compose(
    graph: "Graph", other: "Graph", offset: int | None, same_frame: bool | None
) -> list[Handle]:
    """The graphs' families must agree in type. Whatever can be refused is, before any change."""
    copy = _shifted(other, 0 if offset is None else offset)
    overlaps = overlaps_of(graph, copy)
    for overlap in overlaps:
        overlap.check()
    warnings = []
    if offset != 0 and (collision := colliding_pose(graph, copy)) is not None:
        fault = f"Both graphs have a path through {collision}, and the two differ."
        if offset is None:
            raise InvalidValueError(
                f"{fault} If they are different robots, move their ids apart with offset=. "
                "If the poses are the same, pass offset=0."
            )
        warnings.append(f"{fault} If they are different robots, the offset {offset} is too small.")
    offset = offset or 0
    handles = copy.factors
    provisional = [*graph.provisional_anchors]
    declared = [*graph.declared_anchors, *copy.declared_anchors]
    if graph.variable_count and same_frame:
        declared += [*Anchors(graph).sole_poses(), *Anchors(copy).sole_poses()]
    elif graph.variable_count:
        ours = Anchors(graph)
        theirs = Anchors(copy)
        is_one_map = same_frame is None and _are_one_map(graph, copy, overlaps)
        provisional += _provisional_anchors(
            ours, theirs, is_one_map=is_one_map, trusts_priors=same_frame is None
        )
        kept = _kept_by_assumption(ours, theirs, {*provisional, *copy.provisional_anchors})
        if kept is not None and same_frame is None and not is_one_map:
            warnings.append(
                f"Kept the anchor of {kept}, taking the maps to be in one frame. If so, say "
                "same_frame=True (--same-frame). If each has its own, pass same_frame=False "
                "(--own-frames)."
            )
    provisional += copy.provisional_anchors
    notes = [*other.notes, *_remove_repeats(graph, copy)]
    source = None
    if isinstance(other.source, JoinableSource):
        source = other.source.joined_to(graph.source, offset)
    elif not (graph.variable_count or offset):
        source = other.source
    if other.source is not None and source is None:
        notes += other.source.extras()

    for table in copy.tables.values():
        wins = np.asarray(fixed_components(table, slice(table.count)).any(axis=1))
        for pose in provisional:
            if pose.family is table.family and pose in copy:
                wins[table.find(pose.ids.ravel())] = False
        _add_variables(graph, table, 0, wins)
    added = []
    for handle in handles:
        factors = _factors_of(copy, Handle(handle.group, handle.group.live_rows()))
        if not len(factors):
            added.append(handle[:0])
            continue
        if source is None or handle.group.key in graph.groups:  # a line names only one factor
            columns = replace(factors.columns, line=None, kept=())
            factors = replace(factors, columns=columns, origin=None)
        added.append(graph.add(factors))
    graph.source = source or graph.source
    graph.notes += [note for note in notes if note not in graph.notes]
    for note in warnings:
        warn(graph, note)
    graph.provisional_anchors = list(dict.fromkeys(provisional))
    pending = set(provisional)
    graph.declared_anchors = [pose for pose in dict.fromkeys(declared) if pose not in pending]
    graph.settle_anchors()
    return added
