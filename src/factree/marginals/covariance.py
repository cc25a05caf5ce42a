"""Covariances at a solution: of each variable, of several jointly, and of relative poses."""

from functools import cached_property
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.core.charts import world_to_body
from factree.core.dense_factor import coordinate_slopes
from factree.core.problem import Family, Problem
from factree.core.table import FIXED
from factree.core.variables import Keys
from factree.errors import (
    InvalidValueError,
    LimitError,
    ShapeError,
    UnderconstrainedError,
    VariableTypeError,
)
from factree.geometry.manifold import LieGroup
from factree.geometry.spaces import Space, Vec
from factree.linear.inverse import SelectedInverse
from factree.linear.paths import PathSolver
from factree.marginals.diagnosis import Finding, findings_among_factors, refusal
from factree.marginals.far_origin import linearize_exactly
from factree.nonlinear.null_space import FreeDirections, factorize_carefully
from factree.nonlinear.sparse_solver import Analysis, SparseSolver
from factree.nonlinear.state import EPSILON
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import require_memory

Frame: TypeAlias = Literal["body", "world"]

MOST_JOINT_UNKNOWNS = 20_000

# Squaring the Jacobian changes the inverse by up to EPSILON * sum(H[k, k] * inverse[k, k]),
# relatively. Past this, QR takes over. A pivot that is only rounding error gives about 1.
_MOST_CHOLESKY_ERROR = 1e-4
_SAMPLED_VARIABLES = 32
_CANCELLATION = 1e-12  # what is left of two steps that cancel


def require_joint_fits(size: int) -> None:
    if size > MOST_JOINT_UNKNOWNS:
        raise LimitError(
            f"A joint covariance has at most {MOST_JOINT_UNKNOWNS:,} rows, not {size:,}."
        )


class _Variables(NamedTuple):
    family: Family
    firsts: Indices  # each one's first unknown, or NONE if it is fixed
    values: Floats

    @property
    def unknowns(self) -> Indices:
        return _unknowns(self.firsts, self.family.space.dim)


def _relative_jacobians(a: _Variables, b: _Variables, frame: Frame) -> Floats | None:
    """Of b as seen from a, by the steps of b and then of a. None if the types have no such view."""
    group = a.family.space.manifold
    space = b.family.space
    if group is None and a.family.space == space:
        return np.tile(np.hstack([np.eye(space.dim), -np.eye(space.dim)]), (len(a.firsts), 1, 1))
    if group is None or not issubclass(group, LieGroup):
        return None
    if space not in (a.family.space, Vec(getattr(group, "point_size", 0))):
        return None
    seen, jacobians = coordinate_slopes(b.family, b.values, (a.family, a.values))
    return _inverse(world_to_body(space, seen)) @ jacobians if _is_world(frame) else jacobians


class Marginals:
    """Covariances from the inverse of the information matrix, by Cholesky or else by QR.

    If the matrix is singular, one unknown is held for each null vector. A quantity that no null
    vector changes then has its true covariance, and any other is refused.
    """

    def __init__(self, problem: Problem, analysis: Analysis, values: Floats, use_qr: bool) -> None:
        self._problem = problem
        self._analysis = analysis
        self._values = values
        self._solver = "qr" if use_qr else "cholesky"
        self._is_precise = self._invert()
        if not (self._is_precise or use_qr):
            self._solver = "qr"
            self._is_precise = self._invert()

    def _factorized(self) -> SparseSolver:
        system = SparseSolver(
            self._problem, self._analysis, self._values, Stopwatch(""), None, self._solver
        )
        linearize_exactly(system, self._values)
        factorize_carefully(system)
        return system

    def _invert(self) -> bool:
        """Compute the selected inverse, and return whether its error bound is small."""
        system = self._factorized()
        if not (system.uses_qr or system.is_determined()):
            return False
        diagonal = system.diagonal()
        self._first_unknown = system.first_unknown
        self._free = FreeDirections(system)
        self._inverse = SelectedInverse(system.cholesky)
        variances = self._inverse.blocks(np.arange(len(diagonal), dtype=np.int32), 1).ravel()
        self._is_undetermined = (self._first_unknown == NONE) & (self._problem.flags & FIXED == 0)
        if len(self._free.vectors):
            is_moved = self._free.move(self._free.vectors, variances)
            self._is_undetermined[system.state.owners()[is_moved]] = True
        return bool(EPSILON * (abs(variances) * diagonal).sum() < _MOST_CHOLESKY_ERROR)

    @cached_property
    def _findings(self) -> list[Finding]:
        return findings_among_factors(self._problem, self._values, self._analysis.threads)

    def _refusal(self, variables: Indices) -> UnderconstrainedError:
        """An error with the findings that concern these variables."""
        findings = [
            finding
            for finding in self._findings
            if np.isin(self._problem.select(finding.variables), variables).any()
        ]
        return refusal(findings or self._findings)

    def is_determined(self, keys: Keys) -> NDArray[np.bool_]:
        family, rows = self._problem.locate(keys, "solution")
        is_determined: NDArray[np.bool_] = ~self._is_undetermined[family.variables][rows]
        return is_determined.reshape(keys.ids.shape)

    def _require_determined(self, keys: Keys) -> None:
        if not (is_determined := self.is_determined(keys)).all():
            raise self._refusal(self._problem.select(keys)[~is_determined.ravel()])

    @cached_property
    def _paths(self) -> PathSolver:
        return PathSolver(self._factorized().cholesky)  # the inverse overwrote the first factor

    def _locate(self, keys: Keys) -> _Variables:
        family, rows = self._problem.locate(keys, "solution")
        firsts = self._first_unknown[family.variables][rows]
        unused = (firsts == NONE) & (self._problem.flags[family.variables][rows] & FIXED == 0)
        if unused.any():
            raise UnderconstrainedError(
                f"{family.keys(rows[unused])} is in no factor. Add a measurement of it, or fix it."
            )
        return _Variables(family, firsts, family.rows_in(self._values)[rows])

    def _blocks(self, firsts: Indices, dim: int) -> Floats:
        """The diagonal blocks that begin at these unknowns.

        The selected inverse subtracts large variances to get small ones, even after QR. Solving
        along paths of the elimination tree does not, but is slower, so a sample decides.
        """
        blocks = self._inverse.blocks(firsts, dim)
        if self._is_precise or not len(firsts):
            return blocks

        def by_paths(chosen: Indices) -> Floats:
            return np.array(
                [self._covariance_of(own, np.eye(dim)) for own in _unknowns(chosen, dim)]
            )

        sample = slice(None, None, -(1 + len(firsts) // _SAMPLED_VARIABLES))
        right = by_paths(firsts[sample]).diagonal(0, 1, 2)
        errors = abs(blocks[sample].diagonal(0, 1, 2) - right)
        return blocks if (errors <= _MOST_CHOLESKY_ERROR * right).all() else by_paths(firsts)

    def each(self, keys: Keys, frame: Frame) -> Floats:
        family, firsts, values = self._locate(keys)
        self._require_determined(keys)
        blocks = self._blocks(firsts, family.space.dim)
        if (changes := to_frame(family, values, frame)) is not None:
            blocks = changes @ blocks @ changes.swapaxes(-1, -2)
        return blocks.reshape(*keys.ids.shape, *blocks.shape[1:])

    def _covariance_of(self, unknowns: Indices, combinations: Floats) -> Floats:
        """Of linear combinations, given as rows, of some unknowns. NONE stands for a constant."""
        return self._paths.covariance(unknowns[unknowns != NONE], combinations[:, unknowns != NONE])

    def joint(self, selection: list[Keys], frame: Frame) -> Floats:
        size = sum(keys.ids.size * keys.family.space.dim for keys in selection)
        require_joint_fits(size)
        require_memory(4 * 8 * size * size, "This joint covariance")
        unknowns = np.empty(size, np.int32)
        combinations = np.eye(size)
        first = 0
        for keys in selection:
            family, firsts, values = self._locate(keys)
            self._require_determined(keys)
            rows = first + np.arange(len(firsts) * family.space.dim).reshape(-1, family.space.dim)
            unknowns[rows] = _unknowns(firsts, family.space.dim)
            first += rows.size
            if (changes := to_frame(family, values, frame)) is not None:
                combinations[rows[..., np.newaxis], rows[:, np.newaxis]] = changes
        return self._covariance_of(unknowns, combinations)

    def cross(self, keys: Keys, other: Keys, frame: Frame) -> Floats:
        """From the other's columns of the inverse, which take one substitution each."""
        if other.ids.ndim:
            raise ShapeError(f"other must be one variable, not {other}.")
        many = self._locate(keys)
        one = self._locate(other)
        self._require_determined(keys)
        self._require_determined(other)
        rows = many.unknowns
        blocks = np.zeros((*rows.shape, one.family.space.dim))
        system = self._factorized()
        for column, unknown in enumerate(one.unknowns[0]):
            if unknown != NONE:
                gradient = np.zeros(system.cholesky.symbolic.layout.unknown_count)
                gradient[unknown] = -1
                system.cholesky.replace_gradient(gradient)
                blocks[..., column] = np.where(rows == NONE, 0, system.cholesky.solve()[rows])
        if (changes := to_frame(many.family, many.values, frame)) is not None:
            blocks = changes @ blocks
        if (changes := to_frame(one.family, one.values, frame)) is not None:
            blocks = blocks @ changes.swapaxes(-1, -2)
        return blocks.reshape(*keys.ids.shape, *blocks.shape[1:])

    def relative(self, a: Keys, b: Keys, frame: Frame) -> Floats:
        try:
            a, b = map(Keys, (a.family, b.family), np.broadcast_arrays(a.ids, b.ids))
        except ValueError:
            raise ShapeError(f"{a} and {b} have different shapes.") from None
        origins = self._locate(a)
        targets = self._locate(b)
        space = targets.family.space
        if (jacobians := _relative_jacobians(origins, targets, frame)) is None:
            raise VariableTypeError(
                f"{b} ({space}) cannot be seen from {a} ({origins.family.space})."
            )
        unknowns = np.hstack([targets.unknowns, origins.unknowns])
        blocks = np.array(list(map(self._covariance_of, unknowns, jacobians)))
        if len(self._free.vectors) and len(blocks):
            steps = np.where(unknowns == NONE, 0.0, self._free.vectors[:, unknowns])
            changes = (jacobians @ steps[..., np.newaxis])[..., 0]
            rounding = (abs(jacobians) @ abs(steps)[..., np.newaxis])[..., 0] * _CANCELLATION
            changes[abs(changes) < rounding] = 0
            is_moved = self._free.move(changes, blocks.diagonal(axis1=1, axis2=2)).any(axis=1)
            if is_moved.any():
                ends = (self._problem.select(keys)[is_moved] for keys in (a, b))
                raise self._refusal(np.concatenate(list(ends)))
        return blocks.reshape(*a.ids.shape, space.dim, space.dim)


def _unknowns(firsts: Indices, dim: int) -> Indices:
    column = firsts[:, np.newaxis]
    return np.where(column == NONE, column, column + np.arange(dim, dtype=np.int32))


def _inverse(matrices: Floats) -> Floats:
    return np.asarray(np.linalg.inv(matrices), np.float64)


def _is_world(frame: Frame) -> bool:
    if frame not in ("body", "world"):
        raise InvalidValueError(f"frame must be 'body' or 'world', not {frame!r}.")
    return frame == "world"


class _Chart(Protocol):
    @property
    def space(self) -> Space: ...
    @property
    def in_world_axes(self) -> bool: ...


def to_frame(family: _Chart, values: Floats, frame: Frame) -> Floats | None:
    """The matrices that take the solver's steps to a frame, or None if they are in it."""
    if _is_world(frame) == family.in_world_axes or family.space.manifold is None:
        return None
    changes = world_to_body(family.space, values)
    return changes if family.in_world_axes else _inverse(changes)
