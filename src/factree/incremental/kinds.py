"""What a smoother keeps for each family of variables, and for each kind of factor."""

import itertools
import struct
from types import SimpleNamespace
from typing import Any

import numpy as np

from factree.autodiff.launch import Launch, Port
from factree.core.columns import Columns
from factree.core.factor import Factors
from factree.core.table import grown
from factree.core.variables import Variables
from factree.geometry.manifold import Manifold
from factree.geometry.planar import SE2
from factree.geometry.spatial import SE3
from factree.incremental import layout, world_motion
from factree.incremental.layout import (
    LEAST_CAPACITY,
)
from factree.runtime.arrays import Floats

_packing: Any = struct.Struct  # whose stubs do not take arrays for buffers
_UNLIMITED_SCALE = 1e100  # of a loss, which then does nothing


class LiveFamily:
    def __init__(self, family: Variables, number: int) -> None:
        self.family = family
        self.number = number
        self.space = space = family.space
        self.slots: dict[int, int] = {}  # by id
        self.free: list[int] = []
        self.in_world_axes = False  # as in `Family`
        self.translation_size = world_motion.position_size(space)
        self.is_pose = space.manifold in (SE2, SE3)
        shape = SimpleNamespace(block=0, size=space.size, dim=space.dim)

        def offset(place: Any) -> int:
            return int(place.py_func(shape))

        self.step = offset(layout.step_at)
        self.applied = offset(layout.applied_at)
        self.verified = offset(layout.verified_at)
        self.holds = offset(layout.holds_at)
        self.information = offset(layout.information_at)
        self.estimate = offset(layout.estimate_at)
        self.guess = offset(layout.guess_at)
        self.previous = offset(layout.previous_at)
        self.lower = offset(layout.lower_at)
        self.block_end = self.lower + (0 if space.manifold else 2 * space.dim)
        self.is_bounded = False
        self.block = _packing(
            f"{-8 * layout.HEADER}x{space.size}d{8 * (self.estimate - self.step)}x{2 * space.size}d"
        )
        """Packs a new block, header and all: a value as the point, the estimate and the guess."""

    @property
    def has_local(self) -> bool:
        return self.space.manifold is None or self.space.manifold.local is not Manifold.local


class LiveGroup:
    """Factors that share their code. `data` has their data, noise and loss's scale side by side."""

    def __init__(self, factors: Factors, families: list[LiveFamily], number: int) -> None:
        self.form = factors.form._replace(constraint=None)
        self.is_equality = factors.form.constraint is not None
        self.arguments = factors.families
        self.families = families
        self.number = number
        self.is_examined = False  # for its symmetries
        residual = factors.form.residual
        widths = [
            0 if slot in residual.variable_slots else column.shape[1]
            for slot, column in enumerate(factors.columns.inputs)
        ]
        bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
        self._slices = Columns.from_stored(itertools.starmap(slice, bounds), len(self.arguments))
        self.data = np.zeros((0, sum(widths)))
        self.jacobians = np.zeros((0, residual.size * (sum(residual.dims) + 1)))
        self.members = np.zeros((0, len(families)), np.int32)
        self.blocks = np.zeros((len(families), 0), np.int32)
        self.free: list[int] = []
        self.data_row = _packing(f"{sum(widths)}d")
        self.members_row = _packing(f"{len(families)}i")

    @property
    def in_world_axes(self) -> tuple[bool, ...]:
        return tuple(family.in_world_axes for family in self.families)

    @property
    def is_spent(self) -> bool:
        """Whether it has no factors, and only keeps grids from being freed."""
        return self.form.residual.signature.has_grids and len(self.free) == len(self.data)

    def grow(self, least: int) -> None:
        old = len(self.data)
        capacity = max(2 * old, old + least, LEAST_CAPACITY)
        larger = {
            "data": grown(self.data, capacity),
            "members": grown(self.members, capacity),
            "blocks": np.ascontiguousarray(grown(self.blocks.T, capacity).T),
            "jacobians": grown(self.jacobians, capacity),
        }
        vars(self).update(larger)
        self.free[:0] = range(capacity - 1, old - 1, -1)

    def columns(self) -> Columns[Floats]:
        """Views of `data`. Those of the variables are empty."""
        return self._slices.map(lambda own: self.data[:, own])

    def _input_ports(self, data: Columns[Floats], variables: list[Port]) -> list[Port]:
        ports = data.map(Port).with_arguments(self.form.residual.variable_slots, variables)
        return self.form.residual.input_ports([*ports, Port(np.ones((1, 1)))], self.in_world_axes)

    def ports(self, numbers: Floats, *, at_estimates: bool) -> list[Port]:
        variables = [
            Port(numbers[family.estimate if at_estimates else 0 :], blocks)
            for family, blocks in zip(self.families, self.blocks, strict=True)
        ]
        return self._input_ports(self.columns(), variables)

    def jacobians_at(self, row: int, values: list[Floats]) -> Floats:
        """Of one factor, with no loss, at several values of its variables."""
        count = len(values[0])
        data = self.columns().map(lambda column: column[row : row + 1])
        data.loss_scale = np.full((1, 1), _UNLIMITED_SCALE)
        variables = [Port(own, np.arange(count, dtype=np.int32)) for own in values]
        ports = self._input_ports(data, variables)
        jacobians = np.empty((count, self.jacobians.shape[1]))
        ports += Port(jacobians), Port(np.empty((count, 1)))
        Launch().add(self.form.kernel("jacobian", self.in_world_axes), ports, count).run()
        return jacobians.reshape(count, self.form.residual.size, -1)[..., :-1]
