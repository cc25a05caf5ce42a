"""Owns a smoother's arrays: it hands out and takes back slots, and grows what is too small.

Ctrl-C can come at any call, so views are dropped before anything changes, and arrays whose lengths
must agree are replaced in one assignment.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.elimination.graph import NONE, indices
from factree.elimination.quotient import NODE
from factree.errors import LimitError, VariableTypeError
from factree.geometry.spaces import Space
from factree.incremental import state
from factree.incremental.state import (
    CLIQUE,
    COUNTERS,
    FACTOR,
    LEAST_CAPACITY,
    RUNNER,
    VARIABLE,
    Tree,
    Work,
)
from factree.jit import host
from factree.jit.board import new_board
from factree.linear.front import Floats
from factree.linear.records import record_shapes, record_size
from factree.linear.reflections import room_for
from factree.model.factor import Factors
from factree.model.residual import Form, trace_step
from factree.model.table import grown
from factree.model.variables import Variables
from factree.trace.expr import Tape
from factree.trace.launch import Compiled, Port, argument_table, compile_program
from factree.trace.program import Program

COUNTER = {name: index for index, name in enumerate(COUNTERS.names or ())}

_MOST_INDEX = 2**31 - 1
_packing: Any = struct.Struct  # whose stubs do not take arrays for buffers
_LABELS = _packing("2Q")
_FACTOR = _packing(f"2q3i{FACTOR.itemsize - 28}x")


@functools.cache
def _estimate_kernel(space: Space, shift: bool) -> Compiled:
    tape = Tape()
    moved = trace_step(space, tape.inputs(0, space.size), tape.inputs(1, space.dim), shift)
    return compile_program(Program(2, [moved]))


def _aligned(size: int) -> Floats:
    host.require_memory(8 * size, "The smoother")
    memory = np.empty(size + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + size]


class LiveFamily:
    def __init__(self, family: Variables, number: int) -> None:
        self.family, self.space, self.number = family, family.space, number
        self.slots: dict[int, int] = {}  # by id
        self.free: list[int] = []
        self.shifts = False  # as `Family.shifts`
        self.step, self.holds = self.space.size, self.space.size + 2 * self.space.dim  # in a block
        self.estimate = self.holds + self.space.dim
        self.block_end = self.estimate + self.space.size
        self.block = _packing(f"16x{self.step}d{8 * (self.block_end - self.step)}x")
        """Packs a point of linearisation between zeros, from the block's flags on."""


class LiveGroup:
    """Factors that share their code. `data` has their data, noise and loss's scale side by side."""

    def __init__(
        self, factors: Factors, families: list[LiveFamily], number: int, use_qr: bool
    ) -> None:
        self.form, self.arguments, self.families, self.number = (
            factors.form,
            factors.families,
            families,
            number,
        )
        residual = factors.form.residual
        self.data_slots = [
            k for k in range(len(factors.families) + 2) if k not in residual.variable_slots
        ]
        self.widths = [factors.columns[slot].shape[1] for slot in self.data_slots]
        width = sum(residual.dims) + 1
        self.height = residual.size if use_qr or factors.form.is_wide else 0
        self.data, self.records = (
            np.zeros((0, sum(self.widths))),
            np.zeros((0, self.height * width or record_size(width))),
        )
        self.members, self.blocks = (
            np.zeros((0, len(families)), np.int32),
            np.zeros((len(families), 0), np.int32),
        )
        self.free: list[int] = []
        self.data_row = _packing(f"{sum(self.widths)}d")
        self.members_row = _packing(f"{len(families)}i")

    def grow(self, least: int) -> None:
        old = len(self.data)
        capacity = max(2 * old, old + least, LEAST_CAPACITY)
        self.data, self.members, self.blocks, self.records, self.costs, self.rows = (
            grown(self.data, capacity),
            grown(self.members, capacity),
            np.ascontiguousarray(grown(self.blocks.T, capacity).T),
            np.empty((capacity, self.records.shape[1])),
            np.empty((capacity, 1)),
            indices(capacity),
        )
        self.free[:0] = range(capacity - 1, old - 1, -1)

    def columns(self) -> list[Floats]:
        return np.hsplit(self.data, np.cumsum(self.widths)[:-1])

    def ports(self, numbers: Floats, *, at_estimates: bool) -> list[Port]:
        ports = dict(zip(self.data_slots, map(Port, self.columns()), strict=True))
        for slot, family, blocks in zip(
            self.form.residual.variable_slots, self.families, self.blocks, strict=True
        ):
            ports[slot] = Port(numbers[family.estimate if at_estimates else 0 :], blocks)
        shifts = tuple(family.shifts for family in self.families)
        return self.form.residual.input_ports(
            [*map(ports.__getitem__, sorted(ports)), Port(np.ones((1, 1)))], shifts
        )


class Store:
    def __init__(self, use_qr: bool) -> None:
        self.use_qr = use_qr
        self.families: dict[str, LiveFamily] = {}
        self.groups: dict[tuple[Form, tuple[Variables | None, ...]], LiveGroup] = {}
        self.numbered_families: list[Variables] = []
        self.variables, self.factors = np.zeros(0, VARIABLE), np.zeros(0, FACTOR)
        self.labels = np.zeros((0, 2), np.uint64)  # each variable's family's number, and its id
        self.blocks: list[int] = []
        self.free_factors: list[int] = []
        self.cliques, self.ints, self.reals = (
            np.zeros(LEAST_CAPACITY, CLIQUE),
            indices(4096),
            _aligned(1 << 15),
        )
        self.numbers, self._numbers_end = np.zeros(1024), 2
        self.numbers[state.ONE] = 1.0
        self._retired = indices(len(self.cliques))
        self.due, self.free_blocks = indices(0), np.full(2 * state.SIZE_CLASSES, NONE)
        self._counters = np.zeros(len(COUNTER), np.int64)
        self.counters = self._counters.data  # which Python reads quicker
        self.clear_tree()
        self._zeros = np.zeros(0)
        self._pool, self._tallest, self._journal = 1 << 14, 64, 0
        self._views: tuple[Tree, Work] | None = None

    def extent(self) -> tuple[int, int, int, int]:
        """How many families, groups, variables' slots and numbers it has made."""
        return len(self.families), len(self.groups), len(self.blocks), self._numbers_end

    def shrink_to(self, extent: tuple[int, int, int, int]) -> None:
        """Forget what was made since, of which nothing may be in use.

        A family or group whose code cannot be compiled would otherwise spoil every later call.
        """
        family_count, group_count, slot_count, numbers_end = extent
        if (family_count, group_count) != (len(self.families), len(self.groups)):
            self.invalidate()
            self.groups = dict(list(self.groups.items())[:group_count])
            self.families = dict(list(self.families.items())[:family_count])
        self.blocks[slot_count:], self._numbers_end = [], numbers_end

    def family_for(self, family: Variables) -> LiveFamily:
        live = self.families.get(family.name)
        if live is None:
            self.invalidate()
            live = LiveFamily(family, len(self.families))
            self.numbered_families[live.number :], self.families[family.name] = [family], live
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
            slot, block = len(self.blocks), self._numbers_end - state.IS_WAITING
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
            self.variables[slot] = state.fresh_variable(
                block, family.number, family.space.size, family.space.dim
            )
            self._numbers_end = block + family.block_end
            self.blocks.append(block)
        family.block.pack_into(self.numbers, 8 * (self.blocks[slot] + state.IS_WAITING), *value)
        _LABELS.pack_into(self.labels, 16 * slot, family.number, label)
        return slot

    def group_for(self, factors: Factors) -> LiveGroup:
        key = factors.form, factors.families
        group = self.groups.get(key)
        if group is None:
            families = [self.family_for(family) for family in factors.families if family]
            group = LiveGroup(factors, families, len(self.groups), self.use_qr)
            group.grow(0)
            self.invalidate()
            self.groups[key] = group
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
        slot, row = self.free_factors.pop(), group.free.pop()
        _FACTOR.pack_into(self.factors, slot * _FACTOR.size, serial, 0, group.number, row, NONE)
        group.data_row.pack_into(group.data, row * group.data_row.size, *numbers)
        group.members_row.pack_into(group.members, row * group.members_row.size, *members)
        for place, member in enumerate(members):
            group.blocks[place, row] = self.blocks[member]
        return slot

    def take_factors(self, group: LiveGroup, count: int) -> tuple[list[int], list[int]]:
        """Slots for that many factors, and their rows in the group."""
        self._make_room_for_factors(group, count)
        slots, rows = self.free_factors[-count:], group.free[-count:]
        del self.free_factors[-count:], group.free[-count:]
        return slots, rows

    def factors_at(self, slots: list[int]) -> dict[int, tuple[int, ...]]:
        """The fields of each one's record."""
        found = {}
        for slot in slots:
            found[slot] = _FACTOR.unpack_from(self.factors, slot * _FACTOR.size)
        return found

    def give_back_factors(self, records: dict[int, tuple[int, ...]]) -> None:
        groups = list(self.groups.values())
        for _, _, number, row, _ in records.values():
            groups[number].free.append(row)
        self.free_factors += records

    def make_room(self, status: int) -> None:
        """Grow what a pass found too small."""
        self.invalidate()
        amount = int(self.counters[COUNTER["culprit"]])
        if status == state.NEEDS_CLIQUES:
            count = 2 * len(self.cliques) + len(self.variables)
            self.cliques, self._retired = grown(self.cliques, count), grown(self._retired, count)
        elif status == state.NEEDS_INTS:
            if 2 * (len(self.ints) + amount) > _MOST_INDEX:
                raise LimitError("The smoother's tree is too large. Give it a lag.")
            self.ints = grown(self.ints, 2 * (len(self.ints) + amount))
        elif status == state.NEEDS_REALS:
            used = self.counters[COUNTER["real_end"]]
            reals = _aligned(2 * (len(self.reals) + amount))
            reals[:used] = self.reals[:used]
            self.reals = reals
        elif status == state.NEEDS_POOL:
            self._pool = 2 * max(amount, self._pool)
        elif status == state.NEEDS_WORK:
            self._tallest = 2 * amount
        else:
            self._journal = 2 * max(self._journal, 8 * len(self.numbers))

    def clear_tree(self) -> None:
        """Forget all cliques."""
        self._counters[:], self.free_blocks[:] = 0, NONE
        self.counters[COUNTER["free_clique"]] = NONE
        self.variables["clique"], self.variables["local"], self.factors["clique"] = NONE, 0, NONE

    def zeros(self) -> Floats:
        """A vector over `numbers` and the tallest front, whose first part its users leave zero."""
        if len(self._zeros) != len(self.numbers) + 2 * self._tallest:
            self._zeros = np.zeros(len(self.numbers) + 2 * self._tallest)
        return self._zeros

    def invalidate(self) -> None:
        self._views = None

    def _runner(
        self, code: Compiled, ports: list[Port], rows: NDArray[np.int32], *arrays: NDArray[Any]
    ) -> tuple[int, ...]:
        table = np.array(argument_table(ports, rows), np.int64)
        self._owners.append((table, ports, rows))
        addresses = [array.ctypes.data for array in arrays] or [0, 0, 0]
        return code.address, table.ctypes.data, rows.ctypes.data, 0, *addresses

    def views(self) -> tuple[Tree, Work]:
        """The arguments of the kernels. They must not be rebuilt in the middle of an update."""
        if self._views is None:
            self._owners: list[Any] = []
            numbers, variable_count, groups = (
                self.numbers,
                len(self.variables),
                self.groups.values(),
            )
            rows = [indices(max(variable_count, LEAST_CAPACITY)) for _ in self.families]
            families = [
                self._runner(
                    _estimate_kernel(f.space, f.shifts),
                    [Port(numbers[at:]) for at in (0, f.step, f.estimate)],
                    own,
                )
                for f, own in zip(self.families.values(), rows, strict=True)
            ]
            runners = []
            for group in groups:
                shifts = tuple(family.shifts for family in group.families)
                code = group.form.kernel("jacobian" if group.height else "hessian", shifts)
                ports = [
                    *group.ports(numbers, at_estimates=False),
                    Port(group.records),
                    Port(group.costs),
                ]
                runners.append(
                    self._runner(code, ports, group.rows, group.members, group.records, group.costs)
                )
            shapes = record_shapes(
                [(0, g.form.residual.dims) for g in groups], 1, [g.height for g in groups]
            )
            tree = Tree(
                self.variables,
                self.factors,
                self.cliques,
                self.ints,
                self.reals,
                numbers,
                self.free_blocks,
                self.due,
                np.array(families, RUNNER),
                np.array(runners, RUNNER),
                shapes,
                self._counters.view(COUNTERS),
                self.use_qr,
            )
            self._views = tree, self._scratch()
        return self._views

    def _scratch(self) -> Work:
        cliques, variables, factors = len(self.cliques), len(self.variables), len(self.factors)
        widest = max((sum(g.form.residual.dims) + 1 for g in self.groups.values()), default=0)
        tallest = self._tallest + host.LANES
        return Work(
            retired=self._retired,  # which outlives an update
            fresh=indices(cliques),
            released=indices(factors),
            saved_due=indices(variables),
            weak=indices(variables),
            touched=indices(variables),
            top=indices(cliques),
            orphans=indices(cliques),
            locals=indices(variables),
            gathered=indices(factors),
            journal=np.empty(max(self._journal, 8 * len(self.numbers))),
            pool=indices(self._pool),
            flags=np.empty(variables, np.bool_),
            nodes=np.empty(cliques + variables + factors, NODE),
            targets=indices(max(tallest, widest)),
            work=np.empty(room_for(tallest) + 4 * tallest if self.use_qr else 4 * tallest),
            square=np.empty(record_size(widest)),
            pile=np.zeros(2, np.int64),
            board=new_board(),
        )
