"""Linearises factors that are not in the smoother."""

import itertools

import numpy as np

from factree.autodiff.launch import Launch, Port
from factree.core.factor import Factors
from factree.runtime.arrays import Floats


class Linearization:
    """The code of one kind of factor, without its loss, bound to arrays for so many factors.

    A row of `inputs` has the values of a factor's variables, and then its data, noise and scale.
    """

    def __init__(self, factors: Factors, in_world_axes: tuple[bool, ...], count: int) -> None:
        residual = factors.form.residual
        widths = [column.shape[1] for column in factors.columns.inputs]
        for slot in residual.variable_slots:
            widths[slot] = residual.spaces[slot].size
        self._data_slots = [k for k in range(len(widths)) if k not in residual.variable_slots]
        order = residual.variable_slots + self._data_slots
        self.inputs = np.empty((count, sum(widths)))
        bounds = itertools.pairwise(itertools.accumulate((widths[k] for k in order), initial=0))
        self._columns = [self.inputs[:, first:end] for first, end in bounds]
        ports = [Port(self._columns[order.index(slot)]) for slot in range(len(widths))]
        for slot in residual.variable_slots:  # which kernels always read through an index
            ports[slot] = Port(ports[slot].array, np.arange(count, dtype=np.int32))
        ports = residual.input_ports([*ports, Port(np.ones((1, 1)))], in_world_axes)
        self._linearized = np.empty((count, residual.size, sum(residual.dims) + 1))
        ports += Port(self._linearized.reshape(count, -1)), Port(np.empty((count, 1)))
        code = factors.form._replace(loss=None).kernel("jacobian", in_world_axes)
        self._launch = Launch().add(code, ports, count)

    def fill(self, values: list[Floats], factors: Factors) -> None:
        data = [factors.columns.inputs[slot] for slot in self._data_slots]
        for column, given in zip(self._columns, values + data, strict=True):
            column[:] = given

    def run(self) -> Floats:
        """Each factor's whitened [J r], which the next run overwrites."""
        self._launch.run()
        return self._linearized
