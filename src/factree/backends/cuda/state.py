"""The values of a solve, kept on the GPU."""

from collections.abc import Callable

import cupy
import numpy as np

from factree.backends.cuda.evaluation import DeviceEvaluator
from factree.backends.cuda.launch import Array, Launch, Port, kernel_of
from factree.backends.cuda.layout import Layout
from factree.backends.cuda.programs import step_program
from factree.core.problem import Family, Problem
from factree.nonlinear.state import State
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats


class DeviceState(State):
    xp = cupy
    evaluator: DeviceEvaluator

    def __init__(self, problem: Problem, layout: Layout, values: Floats, clock: Stopwatch) -> None:
        first_unknown = np.full(len(problem.flags), NONE, np.int32)
        for family, moves in layout.moves.items():
            firsts = layout.first_unknown[family] + family.space.dim * np.arange(family.count)
            first_unknown[family.variables] = np.where(moves.get(), firsts, NONE)
        super().__init__(problem, values, first_unknown, layout.size, clock)
        self.evaluator = DeviceEvaluator(layout, values, self.trial)
        self.held = layout.held
        self._layout = layout
        self._stepper = Launch()
        for family, moves in layout.moves.items():
            trial = family.rows_in(self.trial)
            step = layout.rows_in(self._step, family)
            arrays = trial, step, moves.astype(np.float64)[:, np.newaxis], trial
            kernel = kernel_of(step_program, family.space, family.in_world_axes)
            self._stepper.add(kernel, [Port(array) for array in arrays], family.count)

    def to_host(self, array: Array) -> Floats:
        copied: Floats = array.get()
        return copied

    def _copy(self, target: Array, source: Array) -> None:
        target[:] = source

    def _elementwise(self, function: Callable[..., None], *arrays: Array) -> None:
        function(*arrays)

    def _apply_step(self) -> None:
        self._stepper.run()

    def _count_long_steps(self, family: Family) -> tuple[int, int]:
        if (moves := self._layout.moves.get(family)) is None:
            return 0, 0
        steps = self._layout.rows_in(self._step, family)[moves]
        return int((abs(steps) > abs(family.rows_in(self.accepted)[moves])).sum()), steps.size
