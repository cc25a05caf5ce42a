"""Sorts an update's new factors into those that enter with it, and those that are tested after it.

Odometry is trusted. A candidate's square at the estimates is no less than its squared Mahalanobis
distance, so most true ones pass their gate with no need of a covariance.
"""

import itertools
from typing import Any

import numpy as np

from factree.core.factor import SingleFactor
from factree.core.variables import Variables
from factree.incremental.changes import Changes
from factree.incremental.rejection.kinds import Candidate, Kinds, Name, with_squares
from factree.incremental.store import Store

Variable = tuple[Variables, int]


class Intake:
    """It changes nothing. A candidate on an unknown variable is a KeyError."""

    def __init__(
        self, changes: Changes, store: Store, kinds: Kinds, newest: dict[str, int]
    ) -> None:
        self._store = store
        self._changes = changes
        self._newest = newest
        self._predecessors: dict[Variable, int] | None = None
        self.trusted: list[Candidate] = []
        """Odometry, the kinds that are not gated, and the only factor on a new variable."""
        self.passed: list[tuple[Candidate, float]] = []  # each with its score
        self.unchecked: list[Candidate] = []
        """They enter because nothing else would determine their new variables."""
        self.held: list[Candidate] = []
        self.sole_sightings: dict[Name, int] = {}
        steps: dict[tuple[Any, ...], Candidate] = {}
        candidates = []
        for factors, serials in changes.additions:
            kind = kinds.of(factors)
            pairs = (
                [(factors, serials)]
                if type(serials) is int and type(factors) is SingleFactor
                else zip(factors.singles(), np.ravel(serials).tolist(), strict=True)
            )
            for factor, serial in pairs:
                arrival = Candidate(serial, factor, kind)
                step = self._step_of(arrival) if kind.repeated else None
                # Of two claims about one step, either may be a false closure.
                if (step and steps.setdefault(step, arrival) is arrival) or not kind.is_gated:
                    self.trusted.append(arrival)
                else:
                    candidates.append(arrival)
        self.count = len(self.trusted) + len(candidates)
        self.has_candidates = self.count > len(steps)  # for a review, if not for a gate
        if candidates:
            self._screen(candidates, list(steps.values()))

    def _is_new(self, family: Variables, label: int) -> bool:
        live = self._store.families.get(family.name)
        return live is None or label not in live.slots

    def _follows(self, family: Variables, earlier: int, later: int) -> bool:
        """Whether no id lies between them. Ids need not count in ones."""
        if later - earlier == 1:
            return True
        if earlier < self._newest.get(family.name, -1):
            return False
        if self._predecessors is None:
            self._predecessors = {}
            for own in {own for own, _ in self._changes.values}:
                labels = {label for other, label in self._changes.values if other is own}
                labels.add(self._newest.get(own.name, -1))
                for last, label in itertools.pairwise(sorted(labels)):
                    self._predecessors[own, label] = last
        return self._predecessors.get((family, later)) == earlier

    def _step_of(self, arrival: Candidate) -> tuple[Any, ...] | None:
        """A name for the step that it measures, if it is odometry."""
        serial, factor, kind = arrival
        members = factor.members
        if kind.is_declared_odometry:
            return kind, *[keys.label for keys in members]
        for places in kind.repeated:
            family = kind.families[places[0]]
            labels = sorted([members[place].label for place in places])
            for earlier, later in itertools.pairwise(labels):
                if not self._follows(family, earlier, later):
                    return None
        # A step between old variables may have its odometry already.
        is_first = self._is_new(family, labels[-1]) or serial in self._changes.removals
        return (kind, *labels) if is_first else None

    def _screen(self, candidates: list[Candidate], steps: list[Candidate]) -> None:
        guesses = self._changes.values
        reached = {(keys.family, keys.label) for step in steps for keys in step.factor.members}
        for keys, components, is_held in self._changes.holds:
            if is_held and components is None:
                reached.update((keys.family, label) for label in keys.labels())
        moved = {name for name in guesses if not self._is_new(*name)}
        unreached = guesses.keys() - reached - moved
        # The guesses may have been made from a false factor, in which case the odometry misfits.
        squares = list(with_squares([*steps, *candidates], guesses))
        step_serials = {step.serial for step in steps}
        slack = sum([square for arrival, square in squares if arrival.serial in step_serials])
        groups: dict[tuple[Variable, ...], list[tuple[float, Candidate]]] = {}
        for candidate, square in squares:
            if candidate.serial in step_serials:
                continue
            names = [(keys.family, keys.label) for keys in candidate.factor.members]
            sensor = candidate.kind.sensor
            is_near = square + slack < max(sensor.gate, sensor.size)
            if not unreached.isdisjoint(names):
                loose = tuple(name for name in names if name in unreached)
                groups.setdefault(loose, []).append((square, candidate))
            elif is_near and not sensor.needs_distances and moved.isdisjoint(names):
                self.passed.append((candidate, square))
            else:
                self.held.append(candidate)
        for loose, group in groups.items():
            # The half that the guess meets best places the variable, and the rest are tested.
            ranked = [candidate for _, candidate in sorted(group)]
            half = (len(ranked) + 1) // 2
            (self.unchecked if len(ranked) > 1 else self.trusted).extend(ranked[:half])
            self.held += ranked[half:]
            if half == 1 and len(loose) == 1 < len(ranked[0].factor.members):
                ((family, label),) = loose
                self.sole_sightings[family.name, label] = ranked[0].serial

    def entering(self) -> list[tuple[SingleFactor, int]]:
        passed = [candidate for candidate, _ in self.passed]
        arrivals = sorted([*self.trusted, *passed, *self.unchecked])
        return [(arrival.factor, arrival.serial) for arrival in arrivals]
