"""Keeps the rejected factors, and moves factors between them and the engine."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import SingleFactor
from factree.core.graph import Graph
from factree.core.problem import Batch, Problem
from factree.errors import NumericalError, ShapeError, UnderconstrainedError
from factree.incremental.changes import Changes
from factree.incremental.engine import Engine
from factree.incremental.rejection.kinds import Candidate, Guesses, Kinds
from factree.incremental.settings import Update
from factree.incremental.staging import estimates
from factree.runtime.arrays import Floats, Mask


class Ledger:
    """Factors are named by their serials. The engine has none of the rejected, so no fill."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.kinds = Kinds(engine.store)
        self.rejected: dict[int, SingleFactor] = {}
        self.waiting: dict[int, int] = {}
        """The age in updates of each rejected closure that passed its gate, but lacks support."""
        self.newest: dict[str, int] = {}
        """The highest id in each family."""
        self.misses: dict[tuple[str, int], int] = {}
        """The count of rejections in a row, by a variable's family and id."""
        self.report = Update.of_nothing()
        """Of all that the engine has done for the caller's last update."""

    @property
    def factor_count(self) -> int:
        return len(self.engine.slot_of_serial) + len(self.rejected)

    def candidates(self, serials: Iterable[int]) -> list[Candidate]:
        factors = ((serial, self.rejected[serial]) for serial in serials)
        return [Candidate(serial, factor, self.kinds.of(factor)) for serial, factor in factors]

    def book(self, changes: Changes, held: list[Candidate]) -> None:
        """Once the engine has taken the rest of the changes. It may be repeated."""
        for serial in changes.removals:
            self.rejected.pop(serial, None)
            self.waiting.pop(serial, None)
        for serial, factor, _ in held:
            self.rejected[serial] = factor
        for family, label in changes.values:
            if label > self.newest.get(family.name, -1):
                self.newest[family.name] = label

    def reconcile(self) -> None:
        """Forget the rejected factors that the engine has, or that have lost a variable."""
        kept = self.engine.slot_of_serial
        families = self.engine.store.families
        rejected = {
            serial: factor
            for serial, factor in self.rejected.items()
            if serial not in kept
            and all(keys.label in families[keys.family.name].slots for keys in factor.members)
        }
        self.waiting = {serial: age for serial, age in self.waiting.items() if serial in rejected}
        self.misses = {k: count for k, count in self.misses.items() if k[1] in families[k[0]].slots}
        self.rejected = rejected

    def apply(self, changes: Changes) -> None:
        report = self.engine.update(changes)
        self.report = self.report.followed_by(report)
        if report.marginalized_count:
            self.reconcile()

    def change_verdicts(
        self, admitted: list[int], expelled: dict[int, SingleFactor], values: Guesses | None = None
    ) -> bool:
        """Returns whether the engine could take that. If not, the verdicts stay."""
        changes = Changes()
        changes.additions = [(self.rejected[serial], serial) for serial in admitted]
        changes.removals = dict.fromkeys(expelled)
        changes.values = dict(values or {})
        self.rejected.update(expelled)
        try:
            self.apply(changes)
        except (NumericalError, UnderconstrainedError):
            self.reconcile()
            return False
        for serial in admitted:
            self.waiting.pop(serial, None)
            self.rejected.pop(serial, None)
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
