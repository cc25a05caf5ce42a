"""A graph as it stood at one moment, in the arrays that kernels read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.launch import Compiled, Launch, Port
from factree.core.bounds import Bounds
from factree.core.columns import Columns
from factree.core.graph import Graph, refuse_constraints
from factree.core.group import FactorGroup
from factree.core.noise import root_matrices
from factree.core.residual import Evaluation, Form, Output
from factree.core.table import FIXED, VariableTable
from factree.core.variables import Keys, Variables, require_keys
from factree.errors import UnknownVariableError
from factree.geometry.spaces import Space
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import kernel
from factree.symbolic.graph import Lists, indices

Selection: TypeAlias = Keys | Variables | Sequence["Selection"]
"""Some variables, a whole family, or a list of those."""

_UNIT_WEIGHT = np.ones((1, 1))


@dataclass(frozen=True, eq=False)
class Family:
    """The values of all families lie in one flat array, and their variables share one numbering."""

    table: VariableTable
    space: Space
    variables: slice
    numbers: slice
    held: NDArray[np.bool_] | None  # components fixed singly
    bounds: Bounds | None = None

    @property
    def count(self) -> int:
        count: int = self.variables.stop - self.variables.start
        return count

    @property
    def in_world_axes(self) -> bool:
        """Whether steps are along the world's axes, as holding single components needs."""
        return self.held is not None and self.space.has_world_axes

    def rows_in(self, values: Floats) -> Floats:
        return values[self.numbers].reshape(-1, self.space.size)

    def keys(self, rows: Any) -> Keys:
        return Keys(self.table.family, np.sort(np.atleast_1d(self.table.ids[: self.count][rows])))


@dataclass(frozen=True, eq=False)
class Batch:
    """Factors that share their code. Columns are as in `FactorGroup`, less removed factors."""

    group: FactorGroup
    form: Form
    families: tuple[Family | None, ...]
    columns: Columns[NDArray[Any]]
    count: int
    group_rows: NDArray[np.intp] | None = None  # None if it is the group's first `count`
    weights: Floats = field(default_factory=lambda: _UNIT_WEIGHT)

    @cached_property
    def variables(self) -> list[tuple[Family, Indices]]:
        """For each variable argument, its family and its row there in each factor."""
        return [
            (family, column[:, 0] if len(column) == self.count else column.repeat(self.count))
            for family, column in zip(self.families, self.columns.arguments, strict=True)
            if family is not None
        ]

    @property
    def rows_in_group(self) -> NDArray[np.intp]:
        return np.arange(self.count) if self.group_rows is None else self.group_rows

    def ports(self, values: Floats) -> list[Port]:
        """The input ports of the batch's kernels."""
        variables = iter(self.variables)
        ports = [
            Port(column) if family is None else Port(family.rows_in(values), next(variables)[1])
            for family, column in zip(self.families, self.columns.arguments, strict=True)
        ]
        ports += Port(self.columns.noise), Port(self.columns.loss_scale), Port(self.weights)
        shifts = tuple(family.in_world_axes for family, _ in self.variables)
        return self.form.residual.input_ports(ports, shifts)

    def kernel(self, output: Output) -> Compiled:
        moving = output in ("jacobian", "hessian")
        return self.form.kernel(output, tuple(f.in_world_axes for f, _ in self.variables if moving))

    def evaluate(self, values: Floats, output: Evaluation, threads: int = 1) -> Floats:
        """A row for each factor: its cost, its loss's weight, or its (whitened) residual."""
        result = np.empty(
            (self.count, 1 if output in ("cost", "weight") else self.form.residual.size)
        )
        ports = [*self.ports(values), Port(result)]
        Launch().add(self.kernel(output), ports, self.count).run(threads)
        return result

    def information(self) -> Floats:
        """The noise as information matrices: one for each factor, or one that they share."""
        size = self.form.residual.size
        roots = root_matrices(self.columns.noise, size, is_diagonal=self.form.diagonal_noise)
        return roots.swapaxes(-1, -2) @ roots

    def members(self) -> list[Indices]:
        """For each variable argument, each factor's variable in the problem's numbering."""
        return [rows + np.int32(family.variables.start) for family, rows in self.variables]

    def take(self, rows: NDArray[np.intp]) -> "Batch":
        def some(column: NDArray[Any]) -> NDArray[Any]:
            return column if len(column) == 1 and len(rows) else column.take(rows, axis=0)

        return replace(
            self,
            columns=self.columns.map(some),
            count=len(rows),
            group_rows=rows if self.group_rows is None else self.group_rows[rows],
            weights=some(self.weights),
        )

    @property
    def lines(self) -> NDArray[np.int64]:
        """Of the file that the factors were read from, or zeros if there is none."""
        line = self.columns.line
        return np.zeros(self.count, np.int64) if line is None else line[:, 0]

    def line(self, row: int) -> int | None:
        """Of the file that a factor was read from."""
        return None if self.columns.line is None else int(self.columns.line[row, 0])

    def describe(self, row: int) -> str:
        """One factor, named for an error message."""
        variables = ", ".join(str(family.keys(rows[row])) for family, rows in self.variables)
        if origin := self.group.key.origin:
            return f"{origin.path}:{self.line(row)}: {origin.tag} on {variables}"
        return f"{self.form.residual.name} factor {self.rows_in_group[row]} on {variables}"


class Structure(NamedTuple):
    """The block graph. Its variables are those that are free and have a factor."""

    factors: Lists
    sizes: Indices
    numbers: Indices  # of each of the problem's variables here, or NONE

    def matches(self, other: "Structure") -> bool:
        mine = (*self.factors, *self[1:])
        theirs = (*other.factors, *other[1:])
        return all(map(np.array_equal, mine, theirs))


@kernel
def _number_variables(items: Indices, flags: NDArray[np.uint8], index: Indices) -> None:
    for at in range(len(items)):
        index[items[at]] = 0
    count = 0
    for variable in range(len(index)):
        takes_part = index[variable] == 0 and not flags[variable] & FIXED
        index[variable] = count if takes_part else NONE
        count += takes_part
    for at in range(len(items)):
        items[at] = index[items[at]]


@dataclass(frozen=True, eq=False)
class Problem:
    families: dict[str, Family]
    batches: list[Batch]
    values: Floats  # as the graph had them
    flags: NDArray[np.uint8]

    @classmethod
    def of(
        cls, graph: Graph, *, with_removed: bool = False, takes_constraints: bool = False
    ) -> "Problem":
        """Constraints are refused unless the caller knows them from measurements."""
        if not takes_constraints:
            refuse_constraints(graph, "Unlike ft.solve, this call")
        graph.settle_anchors()
        families: dict[str, Family] = {}
        values = [np.empty(0)]
        flags = [np.empty(0, np.uint8)]
        variable = number = 0
        for name, table in graph.tables.items():
            count = table.count
            space = table.family.space
            held = None if table.held is None or not table.held.any() else table.held[:count].copy()
            variables = slice(variable, variable + count)
            numbers = slice(number, number + count * space.size)
            bounds = table.bounds.resized(count) if table.bounds and table.is_bounded else None
            families[name] = Family(table, space, variables, numbers, held, bounds)
            values.append(table.values[:count].ravel())
            flags.append(table.flags[:count])
            variable = variables.stop
            number = numbers.stop
        batches = []
        for key, group in graph.groups.items():
            used = tuple(
                None if family is None else families[family.name] for family in key.families
            )
            batch = Batch(group, key.form, used, group.arrays(), group.count)
            batches.append(
                batch if group.removed is None or with_removed else batch.take(group.live_rows())
            )
        batches = [batch for batch in batches if batch.count]
        return cls(families, batches, np.concatenate(values), np.concatenate(flags))

    def with_families(self, families: Mapping[Family, Family]) -> "Problem":
        """A copy in which each family is replaced."""
        batches = [
            replace(batch, families=tuple(f and families[f] for f in batch.families))
            for batch in self.batches
        ]
        named = {name: families[family] for name, family in self.families.items()}
        return replace(self, families=named, batches=batches)

    @property
    def residual_count(self) -> int:
        """The length of all the residuals together."""
        return sum(batch.count * batch.form.residual.size for batch in self.batches)

    @cached_property
    def unknown_count(self) -> int:
        """Of the variables that are free and have a factor, with any components that are held."""
        return int(self.structure.sizes.sum())

    def incidence(self) -> Lists:
        """The variables of each factor, fixed ones too, in the numbering of `flags`."""
        start = indices(sum(batch.count for batch in self.batches) + 1)
        items = indices(sum(batch.count * len(batch.variables) for batch in self.batches))
        factor = item = 0
        for batch in self.batches:
            arity = len(batch.variables)
            end = item + batch.count * arity
            start[factor : factor + batch.count] = np.arange(item, end, arity, dtype=np.int32)
            for slot, (family, rows) in enumerate(batch.variables):
                np.add(rows, family.variables.start, out=items[item + slot : end : arity])
            factor = factor + batch.count
            item = end
        start[factor] = item
        return Lists(start, items)

    @cached_property
    def structure(self) -> Structure:
        factors = self.incidence()
        index = np.full(len(self.flags), NONE, np.int32)
        _number_variables(factors.items, self.flags, index)
        families = self.families.values()
        counts = [np.count_nonzero(index[family.variables] != NONE) for family in families]
        sizes = np.array([family.space.dim for family in families], np.int32).repeat(counts)
        return Structure(factors, sizes, index)

    def pinned(self) -> NDArray[np.bool_]:
        """Which variables are fixed, in whole or in part."""
        pinned: NDArray[np.bool_] = self.flags & FIXED != 0
        for family in self.families.values():
            if family.held is not None:
                pinned[family.variables] |= family.held.any(axis=1)
        return pinned

    @cached_property
    def first_numbers(self) -> Indices:
        """Where each variable's numbers start in `values`."""
        starts = [
            np.arange(f.numbers.start, f.numbers.stop, f.space.size, dtype=np.int32)
            for f in self.families.values()
        ]
        return np.concatenate(starts)

    def locate(self, keys: Keys, where: str = "graph") -> tuple[Family, Indices]:
        family = self.families.get(require_keys(keys).family.name)
        if family is None or family.space != keys.family.space:
            raise UnknownVariableError(f"The {where} has no family {keys.family!r}.")
        return family, family.table.rows_of(keys, family.count, where)

    def select(self, selection: Selection) -> Indices:
        """Variables in the numbering of `flags`, in the order given. A family goes by id."""
        if isinstance(selection, list | tuple):
            return np.concatenate([indices(0), *map(self.select, selection)])
        if isinstance(selection, Variables):
            selection = self.locate(selection[0:0])[0].keys(slice(None))
        family, rows = self.locate(require_keys(selection))
        return rows + np.int32(family.variables.start)

    def keys_of(self, variables: Indices) -> list[Keys]:
        """The inverse of `select`: one `Keys` for each variable."""
        families = list(self.families.values())
        owners = np.searchsorted([f.variables.stop for f in families], variables, "right").tolist()
        return [
            Keys(
                (table := families[owner].table).family,
                np.array(table.ids[variable - families[owner].variables.start]),
            )
            for owner, variable in zip(owners, variables.tolist(), strict=True)
        ]

    def name_variables(self, chosen: NDArray[np.bool_]) -> str:
        """Some variables, given as a mask in the numbering of `flags`."""
        return " and ".join(
            str(family.keys(chosen[family.variables]))
            for family in self.families.values()
            if chosen[family.variables].any()
        )
