"""Owns a smoother's arrays: it hands out and takes back slots, and grows what is too small.

Ctrl-C can come at any call, so views are dropped before anything changes, and arrays whose lengths
must agree are replaced in one assignment.
"""

import functools
import struct
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Port, argument_table, compile_program
from factree.autodiff.program import Program
from factree.autodiff.scalars import stack
from factree.core.bounds import Bounds
from factree.core.factor import Factors
from factree.core.residual import Form, flatten, trace_step
from factree.core.table import grown
from factree.core.variables import Variables
from factree.errors import LimitError, VariableTypeError
from factree.geometry.manifold import LieGroup
from factree.geometry.spaces import Space
from factree.incremental import layout, symmetry, world_motion
from factree.incremental.arena import SIZE_CLASSES
from factree.incremental.kinds import LiveFamily, LiveGroup
from factree.incremental.layout import (
    CLIQUE,
    FACTOR,
    FAMILY,
    GROUP,
    LEAST_CAPACITY,
    STATE,
    VARIABLE,
    Tree,
    Work,
)
from factree.linear.records import record_shapes, record_size
from factree.linear.reflections import room_for
from factree.runtime import host
from factree.runtime.arrays import NONE, Floats
from factree.runtime.thread_pool import new_task_queue
from factree.symbolic.graph import indices
from factree.symbolic.quotient import NODE

AT = SimpleNamespace(**{name: index for index, name in enumerate(STATE.names or ())})
"""Where each field of the state is in `Store.counters`, or for a float in `Store.measures`."""

_MOST_INDEX = 2**31 - 1
_packing: Any = struct.Struct  # whose stubs do not take arrays for buffers
_LABELS = _packing("2Q")
_FACTOR = _packing("q24x3i4x")  # its serial, group, row and clique


@functools.cache
def _estimate_kernel(space: Space, shift: bool) -> Compiled:
    tape = Tape()
    moved = trace_step(space, tape.inputs(0, space.size), tape.inputs(1, space.dim), shift)
    return compile_program(Program(2, [moved]))


@functools.cache
def _carry_kernel(space: Space) -> Compiled:
    """From a pose before and after a step, and a point: the point, had it moved with the pose."""
    tape = Tape()
    before, after = (space.wrap(tape.inputs(port, space.size)) for port in (0, 1))
    point = stack(tape.inputs(2, world_motion.position_size(space)))
    carried = flatten(after @ (before.inverse() @ point), "point")
    return compile_program(Program(3, [carried], sequential=True))


def _aligned(size: int) -> Floats:
    host.require_memory(8 * size, "The smoother")
    memory = np.empty(size + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + size]


Groups = dict[tuple[Form, tuple[Variables | None, ...]], LiveGroup]


class _Binding(NamedTuple):
    """A group's two entries for the kernels, and the arrays that they point into."""

    key: tuple[Any, ...]
    at_points: tuple[int, ...]
    at_estimates: tuple[int, ...]
    owners: list[Any]


class Store:
    def __init__(self) -> None:
        self.families: dict[str, LiveFamily] = {}
        self.groups: Groups = {}  # which is replaced, never changed
        self.numbered_families: list[Variables] = []
        self.gauge: symmetry.Gauge | None = None  # until something is marginalised
        self.variables = np.zeros(0, VARIABLE)
        self.labels = np.zeros((0, 2), np.uint64)  # each variable's family's number, and its id
        self.due = indices(0)
        self.blocks: list[int] = []
        self.factors = np.zeros(0, FACTOR)
        self.free_factors: list[int] = []
        self.cliques = np.zeros(LEAST_CAPACITY, CLIQUE)
        self._retired = indices(len(self.cliques))
        self.ints = indices(4096)
        self.reals = _aligned(1 << 15)
        self.free_blocks = np.full(2 * SIZE_CLASSES, NONE)
        self.numbers = np.zeros(1024)
        self.numbers[layout.ONE] = 1.0
        self._numbers_end = 2
        self._state = np.zeros(1, STATE)
        # Python reads these quicker than fields.
        self.counters = self._state.view(np.int64).data
        self.measures: Any = self._state.view(np.float64).data
        self.clear_tree()
        self._zeros = np.zeros(0)
        self._pool_size = 1 << 14
        self._dense_size = 1 << 12
        self._tallest = 64
        self.needs_qr_room = False
        self.has_bounds = False
        self.has_equalities = False
        self.arity_of_partial_views = 0  # the most, of factors that are shorter than a variable
        self._bound: dict[LiveGroup, _Binding] = {}
        self._owners: list[Any] = []
        self._views: tuple[Tree, Work] | None = None

    def extent(self) -> tuple[int, Groups, int, int]:
        """Its count of families, its groups, and how many slots and numbers it has made."""
        return len(self.families), self.groups, len(self.blocks), self._numbers_end

    def shrink_to(self, extent: tuple[int, Groups, int, int]) -> None:
        """Forget what was made since, of which nothing may be in use.

        A family or group whose code cannot be compiled would otherwise spoil every later call.
        """
        family_count, groups, slot_count, numbers_end = extent
        if family_count != len(self.families) or groups is not self.groups:
            self.invalidate()
            self.groups = groups
            self.has_equalities = any(group.is_equality for group in groups.values())
            self.families = dict(list(self.families.items())[:family_count])
        self.blocks[slot_count:] = []
        self._numbers_end = numbers_end

    def family_for(self, family: Variables) -> LiveFamily:
        live = self.families.get(family.name)
        if live is None:
            self.invalidate()
            live = LiveFamily(family, len(self.families))
            self.numbered_families[live.number :] = [family]
            self.families[family.name] = live
        elif live.family is not family:
            raise VariableTypeError(
                f"The family {family.name} is {live.space} in this smoother, not {family.space}."
            )
        return live

    def take_variable(self, family: LiveFamily, label: int, value: Sequence[float]) -> int:
        """A slot whose block has just a value. It is the caller's to enter in `family.slots`."""
        if family.free:
            slot = family.free.pop()
        else:
            slot = len(self.blocks)
            block = self._numbers_end - layout.HEADER
            if block + family.block_end > _MOST_INDEX // 2:
                raise LimitError("The smoother has too many variables. Give it a lag.")
            if slot == len(self.variables):
                capacity = max(2 * slot, LEAST_CAPACITY)
                self.invalidate()
                self.variables, self.labels, self.due = (
                    grown(a, capacity) for a in (self.variables, self.labels, self.due)
                )
            if block + family.block_end > len(self.numbers):
                self.invalidate()
                self.numbers = grown(self.numbers, 2 * (block + family.block_end))
            described = self.variables[["block", "family", "size", "dim", "clique"]]
            described[slot] = block, family.number, family.space.size, family.space.dim, NONE
            self._numbers_end = block + family.block_end
            self.blocks.append(block)
        start = 8 * (self.blocks[slot] + layout.HEADER)
        family.block.pack_into(self.numbers, start, *value, *value, *value)
        if family.is_bounded:
            self.lift_bounds(family, slot)
        _LABELS.pack_into(self.labels, 16 * slot, family.number, label)
        return slot

    def lift_bounds(self, family: LiveFamily, slot: int) -> None:
        start = self.blocks[slot] + family.lower
        self.numbers[start : start + 2 * family.space.dim].reshape(2, -1).T[:] = -np.inf, np.inf

    def bounds_of(self, family: LiveFamily, slots: list[int]) -> Bounds:
        if not family.is_bounded:
            return Bounds.none(len(slots), family.space.size)
        starts = self.variables["block"][slots, np.newaxis] + family.lower
        return Bounds(*np.split(self.numbers[starts + np.arange(2 * family.space.dim)], 2, axis=1))

    def group_for(self, factors: Factors) -> LiveGroup:
        key = factors.form, factors.families
        group = self.groups.get(key)
        if group is None:
            families = [self.family_for(family) for family in factors.families if family]
            entries = list(self.groups.items())
            spent = (own.number for _, own in entries if own.is_spent)
            group = LiveGroup(factors, families, next(spent, len(entries)))
            group.grow(0)
            entries[group.number : group.number + 1] = [(key, group)]
            self.invalidate()
            self.groups = dict(entries)
            self.has_equalities |= group.is_equality
        return group

    def _make_room_for_factors(self, group: LiveGroup, count: int) -> None:
        if len(group.free) < count:
            self.invalidate()
            group.grow(count)
        if len(self.free_factors) < count:
            old = len(self.factors)
            self.invalidate()
            self.factors = grown(self.factors, max(2 * old, old + count, LEAST_CAPACITY))
            self.free_factors[:0] = range(len(self.factors) - 1, old - 1, -1)

    def take_factor(
        self, group: LiveGroup, serial: int, members: list[int], numbers: Sequence[float]
    ) -> int:
        """The slot of a factor that is filled in."""
        if not (group.free and self.free_factors):
            self._make_room_for_factors(group, 1)
        slot = self.free_factors.pop()
        row = group.free.pop()
        _FACTOR.pack_into(self.factors, slot * _FACTOR.size, serial, group.number, row, NONE)
        group.data_row.pack_into(group.data, row * group.data_row.size, *numbers)
        group.members_row.pack_into(group.members, row * group.members_row.size, *members)
        for place, member in enumerate(members):
            group.blocks[place, row] = self.blocks[member]
        return slot

    def take_factors(self, group: LiveGroup, count: int) -> tuple[list[int], list[int]]:
        """Slots for that many factors, and their rows in the group."""
        self._make_room_for_factors(group, count)
        slots = self.free_factors[-count:]
        rows = group.free[-count:]
        del self.free_factors[-count:], group.free[-count:]
        return slots, rows

    def factors_at(self, slots: list[int]) -> dict[int, tuple[int, ...]]:
        """The serial, group, row and clique of each."""
        found = {}
        for slot in slots:
            found[slot] = _FACTOR.unpack_from(self.factors, slot * _FACTOR.size)
        return found

    def give_back_factors(self, records: dict[int, tuple[int, ...]]) -> None:
        groups = list(self.groups.values())
        for _, number, row, _ in records.values():
            groups[number].free.append(row)
        self.free_factors += records

    def make_room(self, status: int) -> None:
        """Grow what a pass found too small."""
        self.invalidate()
        amount = self.counters[AT.needed]
        if status == layout.NEEDS_CLIQUES:
            count = 2 * len(self.cliques) + len(self.variables)
            self.cliques, self._retired = grown(self.cliques, count), grown(self._retired, count)
        elif status == layout.NEEDS_INTS:
            if 2 * (len(self.ints) + amount) > _MOST_INDEX:
                raise LimitError("The smoother's tree is too large. Give it a lag.")
            self.ints = grown(self.ints, 2 * (len(self.ints) + amount))
        elif status == layout.NEEDS_REALS:
            used = self.counters[AT.real_end]
            reals = _aligned(2 * (len(self.reals) + amount))
            reals[:used] = self.reals[:used]
            self.reals = reals
        elif status == layout.NEEDS_POOL:
            self._pool_size = 2 * max(amount, self._pool_size)
        elif status == layout.NEEDS_WORK:
            self._tallest = max(2 * amount, self._tallest)
            self.needs_qr_room |= bool(self.counters[AT.is_root_form])
        else:
            self._dense_size = 2 * amount

    def clear_tree(self) -> None:
        """Forget all cliques."""
        marks = self.counters[AT.marks]
        self._state[:] = 0
        self.counters[AT.marks] = marks
        self.free_blocks[:] = self.counters[AT.free_clique] = NONE
        self.variables["clique"] = self.factors["clique"] = NONE

    def zeros(self) -> Floats:
        """A vector over `numbers` and the tallest front, whose first part its users leave zero."""
        if len(self._zeros) != len(self.numbers) + 2 * self._tallest:
            self._zeros = np.zeros(len(self.numbers) + 2 * self._tallest)
        return self._zeros

    def forget_gauge(self, earlier: symmetry.Gauge | None) -> None:
        """Go back to an earlier one."""
        self.invalidate()
        self.gauge = earlier
        for group in self.groups.values():
            group.is_examined = False

    def invalidate(self) -> None:
        self._views = None

    def _call(self, code: Compiled, ports: list[Port], capacity: int) -> tuple[int, int, int, int]:
        """The fields that call generated code on up to that many enlisted rows."""
        rows = indices(max(capacity, LEAST_CAPACITY))
        table = np.array(argument_table(ports, rows), np.int64)
        self._owners.append((table, ports, rows))
        return code.address, table.ctypes.data, rows.ctypes.data, 0

    def _has_points(self, size: int) -> bool:
        spaces = (family.space for family in self.families.values())
        return any(space.manifold is None and space.size == size for space in spaces)

    def _describe_family(self, family: LiveFamily) -> tuple[int, ...]:
        space = family.space
        role = self.gauge.roles.get(family.family.name, world_motion.STAYS) if self.gauge else 0
        chart_code = 0
        if self.gauge and family.has_local and (space.manifold or role != world_motion.STAYS):
            chart_code = world_motion.chart_kernel(space, role, family.in_world_axes).address
        ports = [Port(self.numbers[at:]) for at in (0, family.applied, family.estimate)]
        call = self._call(_estimate_kernel(space, family.in_world_axes), ports, len(self.variables))
        is_group = issubclass(space.manifold or object, LieGroup)
        lengths = family.translation_size
        return (
            *call,
            chart_code,
            _carry_kernel(space).address if is_group and self._has_points(lengths) else 0,
            role,
            lengths,
            space.manifold is None,
            is_group,
            family.in_world_axes,
            family.is_bounded,
        )

    def _describe_group(self, group: LiveGroup, *, at_estimates: bool) -> tuple[int, ...]:
        jacobians = np.empty_like(group.jacobians) if at_estimates else group.jacobians
        costs = np.empty((len(jacobians), 1))
        ports = group.ports(self.numbers, at_estimates=at_estimates)
        code = group.form.kernel("jacobian", group.in_world_axes)
        call = self._call(code, [*ports, Port(jacobians), Port(costs)], len(jacobians))
        addresses = (array.ctypes.data for array in (group.members, jacobians, costs))
        return *call, *addresses, group.is_equality

    def _bind(self, group: LiveGroup) -> _Binding:
        """Anew only if its arrays have moved, since each grid makes a group."""
        old = self._bound.get(group)
        key = id(self.numbers), id(group.data), group.in_world_axes
        if old and old.key == key:
            return old
        self._owners = [self.numbers, group.data]
        calls = [self._describe_group(group, at_estimates=own) for own in (False, True)]
        return _Binding(key, calls[0], calls[1], self._owners)

    def views(self) -> tuple[Tree, Work]:
        """The arguments of the kernels. The work must not be rebuilt in the middle of an update."""
        if self._views is None:
            groups = self.groups.values()
            self._bound = {group: self._bind(group) for group in groups}
            self._owners = []
            residuals = [group.form.residual for group in groups]
            partial = [len(r.dims) for r in residuals if len(r.dims) > 1 and r.size < max(r.dims)]
            self.arity_of_partial_views = max(partial, default=0)
            if self.gauge:
                self.counters[AT.gauge_code] = world_motion.gauge_kernel().address
            tree = Tree(
                variables=self.variables,
                factors=self.factors,
                cliques=self.cliques,
                ints=self.ints,
                reals=self.reals,
                numbers=self.numbers,
                labels=self.labels,
                free_blocks=self.free_blocks,
                due=self.due,
                families=np.array(list(map(self._describe_family, self.families.values())), FAMILY),
                groups=np.array([self._bound[group].at_points for group in groups], GROUP),
                trial_groups=np.array([self._bound[group].at_estimates for group in groups], GROUP),
                shapes=record_shapes(
                    [(0, r.dims) for r in residuals], 1, [r.size for r in residuals]
                ),
                gauge=(self.gauge or symmetry.Gauge()).generators(),
                state=self._state,
            )
            self._views = tree, self._scratch()
        return self._views

    def _scratch(self) -> Work:
        cliques = len(self.cliques)
        variables = len(self.variables)
        factors = len(self.factors)
        widest = max((sum(g.form.residual.dims) + 1 for g in self.groups.values()), default=0)
        largest_dim = max((family.space.dim for family in self.families.values()), default=0)
        tallest = self._tallest + host.LANES
        return Work(
            retired=self._retired,  # which outlives an update
            fresh=indices(cliques),
            released=indices(factors),
            saved_due=indices(variables),
            touched=indices(variables),
            linearized=indices(factors),
            rank_tested=indices(variables),
            top=indices(cliques),
            orphans=indices(cliques),
            locals=indices(variables),
            gathered=indices(factors),
            visited=indices(cliques),
            visited_variables=indices(variables),
            checked=indices(factors),
            own_factors=indices(factors),
            journal=np.empty(2 * len(self.numbers)),
            pool=indices(self._pool_size),
            flags=np.empty(variables, np.bool_),
            nodes=np.empty(cliques + variables + factors, NODE),
            targets=indices(max(tallest, widest)),
            counting=np.arange(tallest, dtype=np.int32),
            front=np.empty(room_for(tallest) + 4 * tallest if self.needs_qr_room else 4 * tallest),
            square=np.empty(record_size(widest)),
            misses=np.empty(max((g.form.residual.size for g in self.groups.values()), default=0)),
            dense=np.empty(max(self._dense_size, largest_dim * (3 * largest_dim + 11))),
            qr_state=np.zeros(2, np.int64),
            task_queue=new_task_queue(),
        )
