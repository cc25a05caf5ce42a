"""The factor graph that users build."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from factree.core.bounds import Bounds, changed_bounds
from factree.core.columns import Columns
from factree.core.factor import Factors, GroupKey, SingleFactor, require_factors
from factree.core.file_source import FileSource
from factree.core.group import FactorGroup, Handle, require_handle
from factree.core.table import FIXED, HAS_VALUE, VariableTable
from factree.core.variables import Keys, Variables, require_keys
from factree.errors import (
    HandleError,
    InvalidValueError,
    MissingValueError,
    ShapeError,
    UnknownVariableError,
    VariableTypeError,
)
from factree.geometry.checks import require_unmasked
from factree.markup import notebook_table

_settling = threading.Lock()  # several threads may solve one graph


def read_values(
    keys: Keys, rows: NDArray[np.int32], values: NDArray[np.float64], flags: NDArray[np.uint8]
) -> Any:
    """The values in the given rows, as a user's type in the shape of `keys`."""
    if np.count_nonzero(is_set := flags.take(rows) & HAS_VALUE) < len(rows):
        raise MissingValueError(f"{keys.family[keys.ids.ravel()[is_set == 0]]} has no value.")
    space = keys.family.space
    return space.from_rows(values.take(rows, axis=0).reshape(*keys.ids.shape, space.size))


class Graph:
    """Variables with their starting values, and factors on them. A failed call changes nothing."""

    provisional_anchors: Sequence[Keys] = ()  # see `core/anchors.py`
    declared_anchors: Sequence[Keys] = ()  # which the user has said are true

    def __init__(self) -> None:
        self.tables: dict[str, VariableTable] = {}
        self.groups: dict[GroupKey, FactorGroup] = {}
        self.notes: list[str] = []
        """What a reader chose or assumed."""
        self.source: FileSource | None = None
        self.analysis: Any = None  # kept by the solver for the next solve

    @property
    def variables(self) -> Mapping[str, Variables]:
        """The families in the graph, by name."""
        return {name: table.family for name, table in self.tables.items()}

    @property
    def factors(self) -> list[Handle]:
        """A handle for the factors of each kind."""
        self.settle_anchors()
        handles = (Handle(group, group.live_rows()) for group in self.groups.values())
        return [handle for handle in handles if len(handle)]

    @property
    def variable_count(self) -> int:
        return sum(table.count for table in self.tables.values())

    @property
    def factor_count(self) -> int:
        return sum(map(len, self.factors))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "analysis": None}  # which is laid out for this machine

    def __repr__(self) -> str:
        return f"<Graph of {self.variable_count:,} variables and {self.factor_count:,} factors>"

    def _repr_html_(self) -> str:
        variables, factors = counts(self)
        rows = [(name, f"{n:,} {self.variables[name].space}") for name, n in variables.items()]
        rows += [(name, f"{n:,} factors") for name, n in factors.items()]
        return notebook_table(self, [*rows, *(("note", note) for note in self.notes)])

    def keys(self, family: Variables | str) -> Keys:
        """A family's variables in this graph, by ascending id."""
        table = self._known(family)
        return Keys(table.family, np.sort(table.ids[: table.count]))

    def keys_of(self, handle: Handle) -> tuple[Keys, ...]:
        """The variables of some factors: one `Keys` for each argument that is a variable."""
        group = self.group_of(handle)
        found = []
        for family, column in zip(group.key.families, group.columns.arguments, strict=True):
            if family is not None:
                rows = np.broadcast_to(column.view(group.count)[:, 0], group.count)[handle.rows]
                found.append(Keys(family, np.asarray(self.tables[family.name].ids[rows])))
        return tuple(found)

    def __contains__(self, keys: Keys) -> bool:
        table = self.tables.get(require_keys(keys).family.name)
        if table is None or table.family is not keys.family:
            return False
        return bool((table.find(keys.ids.ravel()) >= 0).all())

    def __getitem__(self, keys: Keys) -> Any:
        """The starting values of some variables."""
        table, rows = self._rows(keys)
        return read_values(keys, rows, table.values, table.flags)

    def is_fixed(self, keys: Keys) -> Any:
        """For each variable, whether it is fixed as a whole."""
        self.settle_anchors()
        table, rows = self._rows(keys)
        return (table.flags[rows] & FIXED != 0).reshape(keys.ids.shape)[()]

    def set(self, keys: Keys, values: Any) -> None:
        """Give variables their starting values: one for each, or one for all."""
        if type(keys) is Keys and keys.label is not None:
            family = keys.family
            if single := family.space.single_row(values):
                table = self.tables.get(family.name)
                if table is None or table.family is not family:
                    table = self.table_for(family)
                table.set_one(keys.label, single)
                return
        family = require_keys(keys).family
        self._check_families([family])
        numbers = checked_values(keys, values)
        table = self.table_for(family)
        rows = table.include(keys.ids.ravel())
        table.values[rows] = numbers
        table.flags[rows] |= HAS_VALUE

    def fix(self, keys: Keys, components: Iterable[int] | None = None) -> None:
        """Hold variables at their values, or only the given components of their tangent.

        The components of a pose or rotation are along, and about, the world's axes.
        """
        self._check_families([require_keys(keys).family])
        chosen = checked_components(keys, components)
        table = self.table_for(keys.family)
        table.hold(table.include(keys.ids.ravel()), chosen, True)
        if self.provisional_anchors:
            pending = self.provisional_anchors
            meant = [p for p in pending if p.family is keys.family and p.ids in keys.ids]
            self.declared_anchors = [*self.declared_anchors, *meant]
            self.provisional_anchors = [pose for pose in pending if pose not in meant]

    def free(self, keys: Keys, components: Iterable[int] | None = None) -> None:
        """Undo `fix`."""
        table, rows = self._rows(keys)
        table.hold(rows, checked_components(keys, components), False)

    def bound(self, keys: Keys, lower: Any = None, upper: Any = None) -> None:
        """Keep scalars or vectors within bounds. No residual is evaluated outside them.

        A bound is one number, one value for all, or one for each. A side that is left out stays as
        it was, and infinity lifts a bound.
        """
        family = require_keys(keys).family
        self._check_families([family])
        ids = keys.ids.ravel()
        before = Bounds.none(len(ids), family.space.size)
        if (table := self.tables.get(family.name)) and table.bounds:
            rows = table.find(ids)
            is_bounded = rows >= 0
            before.lower[is_bounded] = table.bounds.lower[rows[is_bounded]]
            before.upper[is_bounded] = table.bounds.upper[rows[is_bounded]]
        after = changed_bounds(keys, before, lower, upper)
        table = self.table_for(family)
        table.bound(table.include(ids), after)

    @overload
    def add(self, factors: Factors) -> Handle: ...

    @overload
    def add(
        self, factors: "Graph", *, offset: int | None = None, same_frame: bool | None = None
    ) -> list[Handle]: ...

    def add(
        self,
        factors: "Factors | Graph",
        *,
        offset: int | None = None,
        same_frame: bool | None = None,
    ) -> Any:
        """Add factors. Their variables need not have values yet.

        A whole graph brings its variables too, with `offset` added to their ids, and gives a handle
        for each of its `factors`. A map whose only anchor is a fixed pose, or a prior at the
        origin, loses it once factors join the map to another anchored one. `same_frame=True` keeps
        every anchor, and `False` lets a map's only prior go wherever it is.
        """
        if type(factors) is SingleFactor and not (offset or same_frame):
            if (group := self.groups.get(factors.layout.key)) is None or not group.count:
                return self._start_group(factors)
            numbers: list[float] = []
            for keys in factors.members:
                table = self.tables[keys.family.name]
                label = keys.label
                numbers.append(table.recent.get(label) or table.include_one(label))
            numbers += factors.numbers
            return group.append(numbers)
        if isinstance(factors, Graph):
            from factree.core.composition import compose

            self._check_families(factors.variables.values())
            return compose(self, factors, offset, same_frame)
        if offset or same_frame:
            raise InvalidValueError("offset= and same_frame= are for adding a whole graph.")
        require_factors(factors, "Graph.add", takes_constraints=True)
        key = GroupKey(factors.form, factors.families, factors.origin)
        group = self.groups.get(key)
        self._check_families(factors.families)
        columns = self._resolve(factors)
        count = len(factors)
        if group is None or group.count == 0:
            group = self.groups[key] = FactorGroup(key, columns, count)
        elif count:
            group.extend(columns, count)
        return Handle(group, np.arange(group.count - count, group.count).reshape(factors.shape))

    def remove(self, handle: Handle) -> None:
        """Remove factors. Their variables stay."""
        self._live_group(handle).is_removed()[handle.rows] = True

    def replace(self, handle: Handle, factors: Factors) -> None:
        """Put factors of the same kind, types and form of noise in the place of others."""
        group = self._live_group(handle)
        if not isinstance(factors, Factors) or group.key != (factors.form, factors.families, None):
            raise VariableTypeError(
                f"{factors!r:.60} differ from the {handle.name} factors in kind, families, form of "
                "noise or loss. Remove those and add these."
            )
        if len(factors) != handle.rows.size:
            raise ShapeError(f"{len(factors):,} factors cannot replace {handle.rows.size:,}.")
        group.replace(handle.rows.ravel(), self._resolve(factors))

    def settle_anchors(self) -> None:
        """Release the provisional anchors of maps that have been joined.

        That visits every factor, so it waits until the graph is read, however many are added.
        """
        if self.provisional_anchors:
            from factree.core.anchors import Anchors

            with _settling:
                self.provisional_anchors = Anchors(self).release_needless(self.provisional_anchors)

    def _start_group(self, factor: SingleFactor) -> Handle:
        self._check_families(factor.families)
        rows = [self.table_for(keys.family).include_one(keys.label) for keys in factor.members]
        group = FactorGroup.of_single(factor.layout, [*rows, *factor.numbers])
        self.groups[group.key] = group
        return Handle(group, 0)

    def _resolve(self, factors: Factors) -> Columns[NDArray[Any]]:
        rows = [
            self.table_for(family).include(ids[:, 0])[:, np.newaxis]
            for family, ids in zip(factors.families, factors.columns.arguments, strict=True)
            if family is not None
        ]
        return factors.columns.with_arguments(factors.form.residual.variable_slots, rows)

    def _check_families(self, families: Iterable[Variables | None]) -> None:
        seen: dict[str, Variables] = {}
        for family in filter(None, families):
            table = self.tables.get(family.name)
            first = table.family if table else seen.setdefault(family.name, family)
            if first is not family:
                raise VariableTypeError(
                    f"The family {family.name} is {first.space} in this graph, not {family.space}."
                )

    def table_for(self, family: Variables) -> VariableTable:
        if (table := self.tables.get(family.name)) is None:
            table = self.tables[family.name] = VariableTable(family)
        elif table.family is not family:
            self._check_families([family])
        return table

    def _known(self, family: Variables | str) -> VariableTable:
        name = family if isinstance(family, str) else family.name
        if name not in self.tables:
            raise UnknownVariableError(f"The graph has no family {name}, only {list(self.tables)}.")
        self._check_families([None if isinstance(family, str) else family])
        return self.tables[name]

    def _rows(self, keys: Keys) -> tuple[VariableTable, NDArray[np.int32]]:
        table = self._known(require_keys(keys).family)
        return table, table.rows_of(keys, table.count, "graph")

    def group_of(self, handle: Handle) -> FactorGroup:
        require_handle(handle)
        if handle.rows.size and self.groups.get(handle.group.key) is not handle.group:
            raise HandleError(f"These {handle.name} factors belong to another graph.")
        return handle.group

    def _live_group(self, handle: Handle) -> FactorGroup:
        group = self.group_of(handle)
        if group.removed is not None and group.is_removed()[handle.rows].any():
            raise HandleError(f"Some of these {handle.name} factors were already removed.")
        return group


def counts(graph: Graph) -> tuple[dict[str, int], dict[str, int]]:
    """Of the variables by family, and of the factors by name."""
    factors: dict[str, int] = {}
    for handle in graph.factors:
        factors[handle.name] = factors.get(handle.name, 0) + len(handle)
    return {name: table.count for name, table in graph.tables.items()}, factors


def constraint_names(graph: Graph) -> list[str]:
    """The graph's constraints and bounds, by kind."""
    names = [
        f"{key.form.residual.name} {key.form.constraint} 0"
        for key, group in graph.groups.items()
        if key.form.constraint and len(group.live_rows())
    ]
    return names + [f"bounds on {name}" for name, t in graph.tables.items() if t.is_bounded]


def refuse_constraints(graph: Graph, taker: str) -> None:
    if names := constraint_names(graph):
        raise InvalidValueError(
            f"{taker} takes no constraints or bounds, and this graph has {', '.join(names)}."
        )


def checked_values(keys: Keys, values: Any) -> NDArray[np.float64]:
    """A row of stored numbers for each of the variables, or one for all."""
    family = keys.family
    if (single := family.space.single_row(values)) is not None:
        return np.array([single])
    numbers = family.space.to_rows(values, f"The value of {family.name}")
    if numbers.ndim > 1 and numbers.shape[:-1] != keys.ids.shape:
        raise ShapeError(
            f"{keys} has shape {keys.ids.shape}, but its {family.space} values have batch "
            f"shape {numbers.shape[:-1]}."
        )
    numbers = numbers.reshape(-1, family.space.size)
    if not np.isfinite(numbers).all():
        bad = np.broadcast_to(~np.isfinite(numbers).all(axis=1), keys.ids.size)
        raise InvalidValueError(
            f"The value of {family[keys.ids.ravel()[bad]]} holds NaN or infinity."
        )
    return numbers


def require_graph(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise VariableTypeError(f"Expected an ft.Graph, not {type(graph).__name__}.")
    return graph


def checked_components(keys: Keys, components: Any) -> NDArray[np.intp] | None:
    if components is None:
        return None
    if isinstance(components, Iterable) and not isinstance(components, np.ndarray):
        components = list(components)  # NumPy would take a set or a generator for one object
    require_unmasked(components, "The list of components")
    chosen = np.atleast_1d(components)
    space = keys.family.space
    if chosen.size and (
        chosen.dtype.kind not in "iu" or chosen.min() < 0 or chosen.max() >= space.dim
    ):
        raise InvalidValueError(
            f"The components of {space} are the integers 0 to {space.dim - 1}, not {components}."
        )
    return chosen.astype(np.intp)
