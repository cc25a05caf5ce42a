"""What rejection needs to know of each kind of factor, and the scores of single factors."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from factree.core.factor import Factors, SingleFactor
from factree.core.relative_pose import is_between
from factree.core.variables import Variables
from factree.core.wrapping import WrappingKind
from factree.incremental import uncertainty
from factree.incremental.linearization import Linearization
from factree.incremental.rejection.sensor import Sensor
from factree.incremental.store import Store
from factree.runtime.arrays import Floats

Guesses: TypeAlias = Mapping[tuple[Variables, int], Any]
Name: TypeAlias = tuple[str, int]  # of a variable: its family's name, and its id

_MOST_BOUND = 16  # a linearisation of up to so many factors is kept for the next time


class Kind:
    """Factors that share their code and their families."""

    def __init__(self, factors: Factors, store: Store, sensors: dict[str, Sensor]) -> None:
        residual = factors.form.residual
        self.families = families = [family for family in factors.families if family]
        self.is_declared_odometry = residual.kind.is_odometry
        self.is_gated = residual.has_function and not isinstance(residual.kind, WrappingKind)
        """Linear factors are never rejected. Mixtures and switches doubt themselves."""
        places = (
            [k for k, own in enumerate(families) if own is f] for f in dict.fromkeys(families)
        )
        self.repeated = [own for own in places if len(own) > 1]
        """The places of the variables of each family that it has several of."""
        is_closure = self.is_gated and is_between(residual)
        names = ", ".join(family.name for family in families)
        name = f"{'closure' if is_closure else residual.name}({names}) of {residual.size}"
        self.sensor = sensors.setdefault(name, Sensor(residual.size, is_closure))
        self.is_fix = self.is_gated and len(families) == 1
        self.fewest_fixes = self.is_fix * (1 if residual.size < sum(residual.dims) else 2)
        """How many show it to be a source of fixes. A lone prior on a whole variable is none."""
        self._needs_tree_jacobians = uncertainty.needs_tree_jacobians(factors)
        self._store = store
        self._bound: dict[tuple[Any, ...], Linearization] = {}

    def linearize(
        self, factors: list[SingleFactor], guesses: Guesses, *, at_points: bool = False
    ) -> Floats:
        """Whitened [J r] at the guesses, or the estimates. An unknown variable is a KeyError."""
        store = self._store
        rows = []
        for factor in factors:
            row: list[float] = []
            for keys in factor.members:
                value = guesses.get((keys.family, keys.label))
                if value is None:
                    family = store.families[keys.family.name]
                    if family.family is not keys.family:
                        raise KeyError(keys)
                    start = (
                        store.blocks[family.slots[keys.label]] + (not at_points) * family.estimate
                    )
                    value = store.numbers[start : start + family.space.size].tolist()
                row += value
            row += factor.numbers
            rows.append(row)
        known = [store.families.get(family.name) for family in self.families]
        axes = tuple([bool(family and family.in_world_axes) for family in known])
        if (linearization := self._bound.get((axes, len(rows)))) is None:
            linearization = Linearization(factors[0], axes, len(rows))
            if len(rows) <= _MOST_BOUND:
                self._bound[axes, len(rows)] = linearization
        linearization.inputs[:] = rows
        return linearization.run()

    def innovations(
        self, factors: list[SingleFactor], linearized: Floats
    ) -> uncertainty.Innovations:
        """`linearized` is a copy of their [J r] at the estimates, which it may overwrite."""
        if self._needs_tree_jacobians:
            linearized[..., :-1] = self.linearize(factors, {}, at_points=True)[..., :-1]
        families = self._store.families
        members = [[families[k.family.name].slots[k.label] for k in f.members] for f in factors]
        return uncertainty.innovations(self._store, np.array(members, np.int32), linearized)


class Candidate(NamedTuple):
    serial: int
    factor: SingleFactor
    kind: Kind


class Kinds:
    def __init__(self, store: Store) -> None:
        self.sensors: dict[str, Sensor] = {}
        self._store = store
        self._kinds: dict[Any, Kind] = {}
        self._with_grids: dict[Any, Kind] = {}

    def of(self, factors: Factors) -> Kind:
        key = factors.form, factors.families
        kinds = self._with_grids if factors.form.residual.signature.has_grids else self._kinds
        if (kind := kinds.get(key)) is None:
            kind = kinds[key] = Kind(factors, self._store, self.sensors)
        return kind

    def release_grids(self) -> None:
        """A kind keeps its grids alive, and each frame may bring new ones."""
        self._with_grids.clear()


def names_in(factor: SingleFactor) -> list[Name]:
    return [(keys.family.name, keys.label) for keys in factor.members]


def by_kind(candidates: Iterable[Candidate]) -> dict[Kind, list[Candidate]]:
    found: dict[Kind, list[Candidate]] = {}
    for candidate in candidates:
        found.setdefault(candidate.kind, []).append(candidate)
    return found


def squares_of(linearized: Floats) -> list[float]:
    """Of the whitened residuals. It is infinite for a factor whose [J r] is not finite."""
    squares = []
    for rows in linearized.tolist():
        is_finite = math.isfinite(sum(map(sum, rows)))
        squares.append(sum([row[-1] * row[-1] for row in rows]) if is_finite else math.inf)
    return squares


def with_squares(
    candidates: Iterable[Candidate], guesses: Guesses
) -> Iterator[tuple[Candidate, float]]:
    for kind, own in by_kind(candidates).items():
        linearized = kind.linearize([candidate.factor for candidate in own], guesses)
        yield from zip(own, squares_of(linearized), strict=True)
