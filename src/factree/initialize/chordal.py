"""The chordal start of a pose graph, from two linear problems: rotations, then translations.

Rotations are relaxed to arbitrary matrices and projected back (Martinec and Pajdla, 2007). Both
problems are weighted by the factors' own information, and reuse the main problem's cliques.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factree.autodiff.derivatives import substitute
from factree.autodiff.expr import Tape, Term
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.autodiff.scalars import atan2, sqrt
from factree.core.between_factors import BetweenFactors
from factree.core.residual import Residual, square_rows, whiten
from factree.geometry.manifold import LieGroup
from factree.geometry.matrices import dot
from factree.geometry.planar import SE2, SO2
from factree.geometry.poses import RIGID_GROUPS, translation_size
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Space
from factree.initialize.guesses import Chains
from factree.initialize.start import Start, StartContext
from factree.linear.cholesky import Cholesky, analyze
from factree.linear.records import record_shapes, run_records
from factree.nonlinear.chi_square import redundancy
from factree.nonlinear.minimizer import Descent
from factree.nonlinear.sparse_solver import SparseSolver
from factree.runtime.arrays import NONE, Floats


def dimension(space: Space) -> int:
    return 2 if space.manifold in (SO2, SE2) else 3


def _rotation(pose: Any) -> Any:
    return getattr(pose, "rotation", pose)


def _relaxed(pose: Any) -> list[Sequence[Any]]:
    """The unknowns of a rotation R: R', of which one column is enough in the plane."""
    columns = list(zip(*_rotation(pose).rows(), strict=True))
    return [column[:1] for column in columns] if len(columns) == 2 else list(columns)


def slope_at_identity(residual: Residual) -> Floats:
    """The residual's Jacobian by b where all poses are the identity, as one row of numbers.

    It turns the factor's noise into weights on rotation and translation. As data, it lets all
    kinds of factor share the kernels here. Arguments that are no poses are set to ones.
    """
    residual = residual.fresh()
    numbers: dict[int, Term] = {}
    for space, inputs in zip(residual.spaces, residual.inputs, strict=True):
        group = space.manifold
        neutral = (
            group.identity().components
            if group and issubclass(group, LieGroup)
            else [1.0] * space.size
        )
        numbers.update({node.index: value for node, value in zip(inputs, neutral, strict=True)})
    dim = residual.dims[0]
    entries = [entry for row in residual.jacobian((False, False)) for entry in row[dim:]]
    return np.array([substitute(entries, numbers)], np.float64)


@functools.cache
def _record_kernel(space: Space, size: int, diagonal_noise: bool, rotations: bool) -> Compiled:
    """Ports: a, b, whether each is an anchor, the measurement, noise, slope and weight."""
    tape = Tape()
    a, b, measured = (space.wrap(tape.inputs(port, space.size)) for port in (0, 1, 4))
    slope = tape.inputs(6, size * space.dim)
    by_rows = [slope[first : first + space.dim] for first in range(0, len(slope), space.dim)]
    weights: Any = whiten(tape, 5, diagonal_noise, by_rows, sqrt(tape.input(7, 0)))
    split = translation_size(space.manifold)
    sides = len(_relaxed(a)[0])
    rows: list[list[Any]] = []
    if rotations:  # R_b' = Z' R_a', about zero for all but the anchors
        weight = sqrt(sum(dot(row[split:], row[split:]) for row in weights))
        from_a = tape.input(2, 0)
        from_b = tape.input(3, 0)
        for i, turn in enumerate(zip(*_rotation(measured).rows(), strict=True)):
            errors = [
                from_b * _relaxed(b)[i][k] - from_a * dot(turn, column)
                for k, column in enumerate(zip(*_relaxed(a), strict=True))
            ]
            unit = [float(i == j) for j in range(len(turn))]
            rows.append([weight * entry for entry in (*(-t for t in turn), *unit, *errors)])
    else:
        expected = a @ measured
        error = b.translation - expected.translation
        axes = expected.rotation.rows()
        for row in weights:
            slope = [dot(row[:split], axis) for axis in axes]
            rows.append([*(-s for s in slope), *slope, *[0.0] * (sides - 1), dot(slope, error)])
    return compile_program(Program(8, [square_rows(rows)], frozenset(range(4))))


def _record_ports(
    link: BetweenFactors, values: Floats, anchor_flags: Floats, weighing: Launch
) -> list[Port]:
    """A robust loss keeps the weight that it gives at `values` when `weighing` runs, so that a
    false loop closure which it rejects does not bend the start."""
    batch = link.batch
    weights = link.batch.weights
    ports = batch.ports(values)
    slots = batch.form.residual.variable_slots
    if batch.form.loss:
        weights = np.empty((batch.count, 1))
        weighing.add(batch.kernel("weight"), [*ports, Port(weights)], batch.count)
    return [
        *(ports[slot] for slot in slots),
        *(Port(anchor_flags, ends) for ends in (link.a, link.b)),
        ports[link.slot],
        ports[len(batch.families)],
        Port(batch.form.residual.derived(slope_at_identity)),
        Port(weights),
    ]


def _project(unknowns: list[list[Any]]) -> Sequence[Any]:
    """The components of the rotation nearest to relaxed unknowns, given by columns."""
    if len(unknowns) == 1:
        return [atan2(-unknowns[0][1], unknowns[0][0])]
    largest = sum(abs(entry) for row in unknowns for entry in row)
    rows = [[entry / largest for entry in row] for row in unknowns]
    scale = sqrt(3 / sum(dot(row, row) for row in rows))
    return SO3.nearest([tuple(scale * entry for entry in row) for row in rows], 6).components


@functools.cache
def _update_kernel(space: Space, rotations: bool) -> Compiled:
    """Ports: the values, the solution for each right-hand side, the values again."""
    group: Any = space.manifold
    tape = Tape()
    split = translation_size(group)
    value: list[Any] = list(tape.inputs(0, space.size))
    sides = len(_relaxed(group.identity())[0]) if rotations else 1
    solutions: list[list[Any]] = [list(tape.inputs(1 + k, group.point_size)) for k in range(sides)]
    if rotations:
        value[split:] = _project(solutions)
    else:
        value[:split] = [a + b for a, b in zip(value[:split], solutions[0], strict=True)]
    return compile_program(Program(1 + sides, [value], frozenset(range(1, 1 + sides))))


@functools.cache
def _angle_kernel(space: Space) -> Compiled:
    """Ports: a, b, the measurement, and the square of the angle that it is off by."""
    tape = Tape()
    a, b, measured = (_rotation(space.wrap(tape.inputs(port, space.size))) for port in range(3))
    error = (a @ measured).local(b)
    return compile_program(Program(3, [[dot(error, error)]], frozenset({0, 1})))


def load_kernels(link: BetweenFactors) -> None:
    """All that a chordal start over these factors could call."""
    if link.space.manifold in RIGID_GROUPS:
        form = link.batch.form
        _angle_kernel(link.space)
        for rotations in (True, False) if translation_size(link.space.manifold) else (True,):
            _record_kernel(link.space, form.residual.size, form.diagonal_noise, rotations)
            _update_kernel(link.space, rotations)


class RotationError:
    """The angles between measured rotations and those that the array `values` gives."""

    def __init__(self, link: BetweenFactors, values: Floats) -> None:
        batch = link.batch
        self.link = link
        self._squares = np.empty(batch.count)
        ports = [Port(family.rows_in(values), rows) for family, rows in batch.variables]
        ports += Port(batch.columns.arguments[link.slot]), Port(self._squares)
        self._launch = Launch().add(_angle_kernel(link.space), ports, batch.count)

    def angles(self) -> Floats:
        self._launch.run()
        return np.sqrt(self._squares)

    def largest(self) -> float:
        self._launch.run()
        return math.sqrt(self._squares[self._squares.argmax()])


class _ChordalProblem:
    """The two linear problems of one group of poses."""

    def __init__(self, solver: SparseSolver, chain: Chains) -> None:
        anchors = chain.anchors()
        values = solver.state.trial
        problem = solver.problem
        structure = solver.analysis.structure
        threads = solver.threads
        cliques = solver.analysis.cliques
        group: Any = chain.space.manifold
        size = group.point_size
        sides = 1 if dimension(chain.space) == 2 else 3
        is_linked = np.zeros(len(anchors), np.bool_)
        is_linked[chain.a] = is_linked[chain.b] = True
        runs: list[tuple[int, tuple[int, ...]]] = [(batch.count, ()) for batch in problem.batches]
        for link in chain.links:
            runs[link.batch_index] = link.batch.count, (size, size)
        sizes = is_linked[structure.numbers != NONE] * np.int32(size)
        symbolic = analyze(cliques, structure.factors, sizes, record_shapes(runs, sides), threads)
        cholesky = Cholesky(symbolic, solver.cholesky.memory)
        first_unknown = symbolic.layout.first_unknown.take(structure.numbers)
        is_unknown = is_linked & (first_unknown != NONE)
        held = first_unknown[anchors & is_unknown]
        cholesky.pivoting.shifts[held[:, np.newaxis] + np.arange(size)] = np.inf
        anchor_flags = anchors.astype(np.float64)
        moves = is_unknown & ~anchors
        self._cholesky = cholesky
        self._threads = threads
        self._weighing = Launch()
        inputs = [_record_ports(link, values, anchor_flags, self._weighing) for link in chain.links]
        room = list(np.empty((sides, symbolic.layout.unknown_count)))

        self._stages: list[tuple[Launch, list[Floats], Launch]] = []
        for rotations in (True, False)[: 2 if translation_size(group) else 1]:
            recording = Launch()
            solutions = room if rotations else room[:1]
            updating = Launch()
            for link, ports in zip(chain.links, inputs, strict=True):
                residual, is_diagonal, *_ = link.batch.form
                code = _record_kernel(chain.space, residual.size, is_diagonal, rotations)
                own = Port(run_records(symbolic.shapes, cholesky.records.values, link.batch_index))
                recording.add(code, [*ports, own], link.batch.count)
            for family in problem.families.values():
                if family.space == chain.space:
                    own = Port(family.rows_in(values))
                    firsts = first_unknown[family.variables]
                    ports = [own, *(Port(solution, firsts) for solution in solutions), own]
                    rows = moves[family.variables].nonzero()[0].astype(np.int32)
                    updating.add(_update_kernel(chain.space, rotations), ports, rows)
            self._stages.append((recording, solutions, updating))

    def solve(self) -> None:
        """Overwrite the trial values of the poses, except those of the anchors."""
        self._weighing.run()
        for recording, solutions, updating in self._stages:
            recording.run(self._threads)
            self._cholesky.factorize()
            for side, solution in enumerate(solutions, -len(solutions)):  # the last ones
                solution[...] = self._cholesky.solve(side)
            updating.run(self._threads)


class ChordalStart(Start):
    name = "relaxation"

    def __init__(self, context: StartContext) -> None:
        super().__init__(context)
        self._kept: list[_ChordalProblem] = []

    def instead_of_guess(self) -> Floats | None:
        return None if self.context.guess_is_close else self._values()

    def instead_of_result(self, descent: Descent, report: Callable[[], bool]) -> Floats | None:
        """A guess can be close to a wrong minimum, for example if another solver left it there.

        This start is cheap, so any cost above the expected one gets it, significant or not.
        """
        context = self.context
        if not (context.chains and context.guess_is_close):
            return None
        is_high = 2 * descent.cost > max(redundancy(context.solver.problem), 1)
        return self._values() if is_high else None

    def _values(self) -> Floats:
        context = self.context
        problems = self._kept or [_ChordalProblem(context.solver, c) for c in context.chains]
        if context.is_reused:
            self._kept = problems
        for problem in problems:
            problem.solve()
        values = context.solver.state.trial.copy()
        context.solver.state.revert()
        return context.with_landmarks(values)
