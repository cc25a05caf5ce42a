"""Keeps the rejected factors, and moves factors between them and the engine."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import SingleFactor
from factree.core.graph import Graph
from factree.core.problem import Batch, Problem
from factree.errors import NumericalError, ShapeError, UnderconstrainedError
from factree.incremental import snapshot
from factree.incremental.changes import Changes
from factree.incremental.engine import Engine
from factree.incremental.rejection.intake import Intake
from factree.incremental.rejection.kinds import Candidate, Guesses, Kinds, Name, names_in
from factree.incremental.settings import Update
from factree.incremental.staging import estimates
from factree.runtime.arrays import Floats, Mask


class Ledger:
    """Factors are named by their serials. The engine has none of the rejected, so no fill."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.kinds = Kinds(engine.store)
        self.rejected: dict[int, SingleFactor] = {}
        self._rejected_on: dict[Name, set[int]] = {}
        self.waiting: dict[int, int] = {}
        """The age in updates of each rejected closure that passed its gate, but lacks support."""
        self.newest: dict[str, int] = {}
        """The highest id in each family."""
        self.misses: dict[Name, int] = {}
        """Each variable's count of rejections in a row."""
        self.sole_sightings: dict[Name, int] = {}
        """For each landmark that has only one factor, that factor. Nothing has tested it."""
        self.report = Update.of_nothing()
        """Of all that the engine has done for the caller's last update."""

    @property
    def factor_count(self) -> int:
        return len(self.engine.slot_of_serial) + len(self.rejected)

    def candidates(self, serials: Iterable[int]) -> list[Candidate]:
        factors = ((serial, self.rejected[serial]) for serial in serials)
        return [Candidate(serial, factor, self.kinds.of(factor)) for serial, factor in factors]

    def rejected_on(self, name: Name) -> list[Candidate]:
        return self.candidates(sorted(self._rejected_on.get(name, ())))

    def kept_factor(self, serial: int) -> SingleFactor | None:
        store = self.engine.store
        if (slot := self.engine.slot_of_serial.get(serial)) is None:
            return None
        group = list(store.groups.values())[store.factors["group"][slot]]
        return snapshot.factors_of(store, group, np.array([slot]), False).singles()[0]

    def _reject(self, serial: int, factor: SingleFactor) -> None:
        self.rejected[serial] = factor
        for name in names_in(factor):
            self._rejected_on.setdefault(name, set()).add(serial)

    def _forget(self, serial: int) -> None:
        self.waiting.pop(serial, None)
        if (factor := self.rejected.pop(serial, None)) is not None:
            for name in names_in(factor):
                self._rejected_on.get(name, set()).discard(serial)

    def note_sighting(self, factor: SingleFactor) -> None:
        """Of a factor that agrees with those that its variables had."""
        for name in names_in(factor) if self.misses or self.sole_sightings else ():
            self.misses.pop(name, None)
            self.sole_sightings.pop(name, None)

    def book(self, changes: Changes, intake: Intake) -> None:
        """Once the engine has taken the rest of the changes. It may be repeated."""
        for serial in changes.removals:
            self._forget(serial)
        for serial, factor, _ in intake.held:
            self._reject(serial, factor)
        if sole_sightings := self.sole_sightings:
            for _, factor, _ in intake.trusted + intake.unchecked:
                for name in names_in(factor):
                    sole_sightings.pop(name, None)
            for keys, _, _ in changes.holds:
                for label in keys.labels():
                    sole_sightings.pop((keys.family.name, label), None)
        sole_sightings.update(intake.sole_sightings)
        for family, label in changes.values:
            if label > self.newest.get(family.name, -1):
                self.newest[family.name] = label

    def forget_marginalized(self, report: Update) -> None:
        for family, label in report._gone:
            name = family.family.name, label
            self.misses.pop(name, None)
            self.sole_sightings.pop(name, None)
            for serial in self._rejected_on.pop(name, ()):
                self._forget(serial)

    def reconcile(self) -> None:
        """Forget the rejected factors that the engine has, or that have lost a variable.

        It visits all of them, and is for when an update has stopped halfway.
        """
        kept = self.engine.slot_of_serial
        families = self.engine.store.families
        rejected = {
            serial: factor
            for serial, factor in self.rejected.items()
            if serial not in kept
            and all(keys.label in families[keys.family.name].slots for keys in factor.members)
        }
        self.waiting = {serial: age for serial, age in self.waiting.items() if serial in rejected}
        self.misses, self.sole_sightings = (
            {name: entry for name, entry in entries.items() if name[1] in families[name[0]].slots}
            for entries in (self.misses, self.sole_sightings)
        )
        self.rejected = rejected
        self._rejected_on = {}
        for serial, factor in rejected.items():
            self._reject(serial, factor)

    def apply(self, changes: Changes) -> None:
        report = self.engine.update(changes)
        self.report = self.report.followed_by(report)
        self.forget_marginalized(report)

    def change_verdicts(
        self, admitted: list[int], expelled: dict[int, SingleFactor], values: Guesses | None = None
    ) -> bool:
        """Returns whether the engine could take that. If not, the verdicts stay."""
        changes = Changes()
        additions = [(self.rejected[serial], serial) for serial in admitted]
        changes.additions = list(additions)
        changes.removals = dict.fromkeys(expelled)
        changes.values = dict(values or {})
        for serial, factor in expelled.items():
            self._reject(serial, factor)
        try:
            self.apply(changes)
        except (NumericalError, UnderconstrainedError):
            self.reconcile()
            return False
        for factor, serial in additions:
            self.note_sighting(factor)
            self._forget(serial)
        return True

    def add_rejected(self, graph: Graph, serials: Iterable[int]) -> dict[tuple[Any, int], int]:
        """Variables that the graph lacks get their estimates. Returns serials by group and row."""
        store = self.engine.store
        counts = {name: table.count for name, table in graph.tables.items()}
        found = {}
        for serial in serials:
            handle = graph.add(self.rejected[serial])
            found[handle.group, handle.rows.item()] = serial
        for name, table in graph.tables.items():
            if len(keys := table.family[table.ids[counts.get(name, 0) : table.count]]):
                family = store.families[name]
                slots = [family.slots[label] for label in keys.labels()]
                graph.set(keys, family.space.from_rows(estimates(store, family, slots)))
        return found

    def with_rejected_rows(
        self,
        kept_rows: NDArray[Any],
        serials: NDArray[np.int64],
        is_rejected: Mask,
        evaluate: Callable[[Batch, Floats], NDArray[Any]],
    ) -> NDArray[Any]:
        """A row for each factor, of what a function of a batch and its problem's values gives."""
        graph = Graph()
        serial_at = self.add_rejected(graph, serials[is_rejected].tolist())
        problem = Problem.of(graph)
        rows = dict(zip(serials[~is_rejected].tolist(), kept_rows, strict=True))
        for batch in problem.batches:
            for place, row in enumerate(evaluate(batch, problem.values)):
                rows[serial_at[batch.group, place]] = row
        if len(set(map(len, rows.values()))) > 1:
            raise ShapeError("These factors were replaced by kinds of different lengths.")
        return np.array([rows[serial] for serial in serials.tolist()])
