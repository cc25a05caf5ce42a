"""Max-mixtures (Olson and Agarwal, 2012): of several hypotheses, only the likeliest counts."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.autodiff import expr
from factree.autodiff.expr import Term
from factree.core.columns import Columns
from factree.core.factor import Factors, flatten_columns
from factree.core.noise import root_matrices
from factree.core.problem import Batch
from factree.core.residual import Form, Residual, dot, flatten
from factree.core.wrapping import WrappingKind, arguments_of, inner_batch, require_plain
from factree.errors import HandleError, InvalidValueError, LimitError, ShapeError, VariableTypeError
from factree.geometry import checks
from factree.geometry.spaces import Space, Vec
from factree.runtime.arrays import Floats

MOST_HYPOTHESES = 32
# As in Olson and Agarwal's files.
NULL_WEIGHT = 0.01
NULL_SCALE = 1e-11

# A component is a null hypothesis if it has at most this share of another's information.
_NULL_SHARE = 1e-2


class Component(NamedTuple):
    residual: Residual
    diagonal_noise: bool
    slots: tuple[int, ...]  # of its arguments among the mixture's

    @property
    def root_size(self) -> int:
        size = self.residual.size
        return size if self.diagonal_noise else size * (size + 1) // 2


def _whitened(component: Component, arguments: Sequence[Any], root: Any) -> list[Term]:
    residual = component.residual
    weights = iter(flatten(root, "the noise"))
    terms = residual.called_on([arguments[k] for k in component.slots])
    bands = (terms[k : k + 1 if component.diagonal_noise else None] for k in range(len(terms)))
    return [dot([next(weights) for _ in band], band) for band in bands]


class MixtureKind(WrappingKind):
    """Its arguments are the components' distinct ones, each one's noise, the weights, the offsets.

    Its residual is the winner's, whitened, then a number whose half square is its offset.
    """

    def __init__(self, components: tuple[Component, ...]) -> None:
        self.components = components
        count = len(components)
        distinct: dict[int, tuple[str, Space, bool]] = {}
        for number, (residual, _, slots) in enumerate(components):
            for slot, (name, space, is_variable) in zip(slots, arguments_of(residual), strict=True):
                first = distinct.setdefault(slot, (f"{name} {number}", space, is_variable))
                if first[1:] != (space, is_variable):
                    raise VariableTypeError(f"Components disagree on the type of `{name}`.")
        self.first_root = first_root = len(distinct)
        size = max(component.residual.size for component in components)

        def max_mixture(*arguments: Any) -> list[Term]:
            least: Term = math.inf
            chosen: list[Term] = [math.nan] * (size + 1)
            for number, component in enumerate(components):
                terms = _whitened(component, arguments, arguments[first_root + number])
                terms += [0.0] * (size - len(terms))
                terms.append(expr.apply("sqrt", expr.mul(2.0, arguments[-1][number])))
                square = dot(terms, terms)
                wins = expr.apply("lt", square, least)  # which a NaN never does
                least = expr.where(wins, square, least)
                chosen = [expr.where(wins, *pair) for pair in zip(terms, chosen, strict=True)]
            return chosen

        arguments = [distinct[slot] for slot in range(first_root)]
        arguments += [(f"noise {k}", Vec(c.root_size), False) for k, c in enumerate(components)]
        arguments += [("weights", Vec(count), False), ("offsets", Vec(count), False)]
        super().__init__(max_mixture, [c.residual for c in components], arguments)

    def __reduce__(self) -> Any:
        return mixture_kind, (self.components,)


@functools.cache
def mixture_kind(components: tuple[Component, ...]) -> MixtureKind:
    return MixtureKind(components)


@functools.cache
def _diagonal_places(size: int) -> NDArray[np.intp]:
    return np.flatnonzero(np.equal(*np.triu_indices(size)))


def _log_peaks(component: Component, root: Floats) -> Floats:
    """The logarithm of each density at its mean, over the directions that have information."""
    size = component.residual.size
    lengths = abs(root)
    if not component.diagonal_noise:
        least = 1e-12 * lengths.max(axis=1, keepdims=True, initial=0)
        lengths = lengths[:, _diagonal_places(size)]
        if (singular := (lengths <= least).any(axis=1)).any():
            matrices = root_matrices(root[singular], size, is_diagonal=False)
            found = np.linalg.svd(matrices, compute_uv=False)
            lengths[singular] = np.where(found > least[singular], found, 0.0)
    peaks: Floats = np.log(np.where(lengths > 0, lengths / math.sqrt(math.tau), 1.0)).sum(axis=1)
    return peaks


def weakened(factors: Factors, scale: Any) -> Factors:
    """The factors with their information times `scale`, a number or a column."""
    columns = replace(factors.columns, noise=factors.columns.noise * np.sqrt(scale))
    return replace(factors, columns=columns)


def _checked_weights(weights: ArrayLike | None, count: int) -> Floats:
    found = np.ones(count) if weights is None else checks.as_array(weights, "weights")
    if found.shape[-1:] != (count,):
        raise ShapeError(f"weights must have shape (..., {count}), not {found.shape}.")
    checks.require((found > 0) & (found < np.inf), "The weight", "must be positive and finite")
    return found


def _share_arguments(parts: Sequence[Factors]) -> tuple[list[Component], list[Any], list[Any]]:
    """Components, and the families and columns of the distinct arguments that they refer to."""
    components: list[Component] = []
    families: list[Any] = []
    columns: list[Any] = []

    def holds(slot: int, family: Any, column: NDArray[Any]) -> bool:
        is_alike = families[slot] == family and columns[slot].shape == column.shape
        return bool(is_alike and columns[slot].tobytes() == column.tobytes())

    for part in parts:
        residual = part.form.residual
        own = list(zip(part.families, part.columns.arguments, strict=True))
        twins = (
            other.slots
            for other in components
            if other.residual is residual
            and all(holds(slot, *pair) for slot, pair in zip(other.slots, own, strict=True))
        )
        slots = list(next(twins, ()))
        earlier = range(len(columns))
        for family, column in own[len(slots) :]:
            # Data is shared only as a whole, or each chance match would make another kind.
            slots.append(next((k for k in earlier if family and holds(k, family, column)), -1))
            if slots[-1] < 0:
                slots[-1] = len(columns)
                families.append(family)
                columns.append(column)
        components.append(Component(residual, part.form.diagonal_noise, tuple(slots)))
    return components, families, columns


def max_mixture(
    *components: Factors,
    weights: ArrayLike | None = None,
    null_weight: float | None = None,
    null_scale: float = NULL_SCALE,
) -> Factors:
    """Factors that each count only the likeliest of their components, which may be of any kinds.

    `weights` has shape (..., number of components), and is all ones by default. `null_weight` adds
    a last component that says that all are false: the first, with `null_scale` of its information.
    """
    parts = [require_plain(component, "max_mixture") for component in components]
    if any(part.form.loss for part in parts):
        raise VariableTypeError("The components of a mixture are Gaussian, so they take no loss.")
    if len(parts) + (null_weight is not None) > MOST_HYPOTHESES:
        raise LimitError(f"A mixture has at most {MOST_HYPOTHESES} components.")
    if len(parts) < 1 + (null_weight is None):
        raise InvalidValueError("A mixture needs two components, or one and null_weight=.")
    given = _checked_weights(weights, len(parts))
    if null_weight is not None:
        if not (isinstance(null_weight, Real) and 0 < null_weight < math.inf):
            raise InvalidValueError(f"null_weight must be a positive number, not {null_weight!r}.")
        if not (isinstance(null_scale, Real) and 0 < null_scale < 1):
            raise InvalidValueError(f"null_scale must be between 0 and 1, not {null_scale!r}.")
        parts.append(weakened(parts[0], null_scale))
        given = np.concatenate([given, np.full_like(given[..., :1], null_weight)], axis=-1)
    return mixture_of(parts, given)


def mixture_of(parts: Sequence[Factors], weights: Floats) -> Factors:
    """`max_mixture` for arguments that have been checked."""
    shape, (*_, weights) = flatten_columns(
        [*(np.empty((*part.shape, 1), np.bool_) for part in parts), weights],
        [*(f"component {k}" for k in range(len(parts))), "the weights"],
    )
    parts = [part.broadcast_to(shape) for part in parts]
    components, families, arguments = _share_arguments(parts)
    roots = [part.columns.noise for part in parts]
    peaks = np.log(weights) + np.column_stack(
        np.broadcast_arrays(*map(_log_peaks, components, roots))
    )
    residual = mixture_kind(tuple(components)).residual
    arguments += [*roots, weights, peaks.max(axis=1, keepdims=True) - peaks]
    families += [None] * (len(parts) + 2)
    columns = Columns(arguments, noise=np.ones((1, residual.size)), loss_scale=np.ones((1, 1)))
    return Factors(Form(residual, True, None), tuple(families), shape, columns)


class Mixtures:
    """A batch of mixtures, taken apart. Its arrays have a column for each component."""

    def __init__(self, batch: Batch) -> None:
        kind = batch.form.residual.kind
        if not isinstance(kind, MixtureKind):
            raise HandleError(f"{kind.name} factors are no mixtures.")
        self.batch = batch
        self.kind = kind
        *roots, weights, offsets = batch.columns.arguments[kind.first_root :]
        self.components = [
            inner_batch(batch, Form(residual, is_diagonal, None), slots, roots[k])
            for k, (residual, is_diagonal, slots) in enumerate(kind.components)
        ]
        self.weights, self.offsets = (
            np.broadcast_to(column, (batch.count, len(self))) for column in (weights, offsets)
        )

    def __len__(self) -> int:
        return len(self.components)

    @functools.cached_property
    def shares(self) -> Floats:
        """Each one's information, as a share of the most that a component of its kind has."""
        totals = np.empty(self.offsets.shape)
        for k, part in enumerate(self.components):
            totals[:, k] = np.square(part.columns.noise).sum(axis=1)
        residuals = self.kind.wrapped
        most = [totals[:, [other is own for other in residuals]].max(axis=1) for own in residuals]
        totals /= np.maximum(np.column_stack(most), 1e-300)
        return totals

    @functools.cached_property
    def is_null(self) -> NDArray[np.bool_]:
        return self.shares <= _NULL_SHARE * (1 + 1e-4)

    def misfits(self, values: Floats) -> Floats:
        """Half the whitened squares, and infinity for NaN."""
        costs = np.hstack([part.evaluate(values, "cost") for part in self.components])
        return np.where(np.isnan(costs), np.inf, costs)

    def winners(self, values: Floats) -> NDArray[np.intp]:
        found: NDArray[np.intp] = (self.misfits(values) + self.offsets).argmin(axis=1)
        return found


def is_mixture(batch: Batch) -> bool:
    return isinstance(batch.form.residual.kind, MixtureKind)


def without_null(batch: Batch) -> Batch | None:
    """The main components, row for row, of mixtures that have only a null hypothesis besides.

    None for any other batch.
    """
    if not is_mixture(batch):
        return None
    mixtures = Mixtures(batch)
    mains = np.flatnonzero(~mixtures.is_null.all(axis=0))
    return mixtures.components[mains[0]] if len(mains) == 1 else None
