"""Carries out an update: all of it, or none."""

import math
from typing import Any, NamedTuple

import numpy as np

from factree.incremental import readings, state
from factree.incremental.attach import Thresholds
from factree.incremental.detach import LEAVE, MOVE, TOUCH
from factree.incremental.settings import Settings, Update
from factree.incremental.staging import Changes, Staging
from factree.incremental.store import COUNTER, LiveFamily, Store
from factree.incremental.transaction import NOTHING, WHAT_IS_DUE, WHAT_IS_FREE, run_pass, undo
from factree.incremental.window import Window

_NO_EVENTS = np.empty(0, np.int32)
_UNSETTLED, _WEAK, _FILL = map(COUNTER.__getitem__, ("is_unsettled", "weak", "panel_entries"))
_CONFIRMED, _FIRST_PASS = COUNTER["is_confirmed"], COUNTER["first_pass"]

_REPEAT_FROM = 5  # times the threshold: a new factor's variable moved too far for one linear step
_LEAST_STEP = 1e-11
_FILL_GROWTH, _LEAST_FILL = 1.6, 50_000


class _Outcome(NamedTuple):
    """What an update changes outside the kernels' arrays."""

    staging: Staging
    stamps: dict[int, float]
    gone: list[tuple[LiveFamily, int, int]]  # with their ids and slots
    released: list[int]  # factors' slots
    memory: dict[str, Any]


class Engine:
    """`memory` holds what later updates depend on besides the tree, as plain numbers."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.store = settings, Store(settings.linear_solver == "qr")
        self.slot_of_serial: dict[int, int] = {}
        lag = settings.lag_seconds if settings.lag_steps is None else settings.lag_steps - 1
        self.window = None if lag is None else Window(lag)
        self.order: dict[int, None] = {}  # the variables' slots in order of creation
        self.memory: dict[str, Any] = {
            "serial": 0, "step": 0, "updates": 0, "fill_per_factor": 0.0,
            "radius": math.inf, "faint": 0, "has_priors": False,
        }  # fmt: skip
        threshold, is_dog_leg = float(settings.relinearize_threshold), settings.method == "dog-leg"
        propagate = 0.0 if is_dog_leg else float(settings.propagate_threshold)
        self._thresholds = Thresholds(
            threshold, propagate, max(_REPEAT_FROM * threshold, _LEAST_STEP)
        )

    def _needs_reordering(self) -> bool:
        fill, limit = int(self.store.counters[_FILL]), self.memory["fill_per_factor"] * _FILL_GROWTH
        return bool(0 < limit * len(self.slot_of_serial) < fill)

    def _stage(self, staging: Staging, changes: Changes) -> tuple[dict[int, float], list[int]]:
        """Returns the new stamps by slot, and the slots that the caller asked to marginalise."""
        staging.set_values(changes.values)
        if changes.holds:
            staging.hold(changes)
        staging.remove(changes.removals)
        for factors, serials in changes.additions:
            staging.add(factors, serials)
        stamps = {staging.slot_of(*variable): stamp for variable, stamp in changes.stamps.items()}
        return stamps, [slot for keys in changes.leaving for slot in staging.slots_of(keys)]

    def _passes(
        self, events: list[int], relinearize: int, leaving: list[int], staging: Staging
    ) -> tuple[int, int]:
        """Returns a status and the count of passes."""
        (tree, work), counters, settings = self.store.views(), self.store.counters, self.settings
        listed, count = np.array(events, np.int32), 0
        while True:
            status, count = run_pass(tree, work, listed, relinearize, self._thresholds), count + 1
            if status == state.OK and counters[_WEAK]:
                readings.explain_weak_pivots(self, staging)
            if status == state.OK and settings.method == "dog-leg":
                readings.shorten_step(self)
            if (
                status != state.OK
                or relinearize == NOTHING
                or count >= settings.max_iterations
                or not counters[_UNSETTLED]
            ):
                break
            listed, relinearize = _NO_EVENTS, WHAT_IS_DUE
        if status == state.OK and leaving:  # last, so that their priors are made at the best point
            listed = np.array([word for slot in leaving for word in (LEAVE, slot)], np.int32)
            status = run_pass(tree, work, listed, min(relinearize, WHAT_IS_FREE), self._thresholds)
            if status == state.OK and settings.method == "dog-leg":
                readings.shorten_step(self)
        return status, count

    def _run(
        self, staging: Staging, events: list[int], relinearize: int, leaving: list[int]
    ) -> int:
        store, memory = self.store, dict(self.memory)
        while True:
            status, count = self._passes(events, relinearize, leaving, staging)
            if status == state.OK:
                return count
            culprit = int(store.counters[COUNTER["culprit"]])
            error = readings.failure(self, status, culprit) if status < state.MALFORMED else None
            undo(*store.views())
            self.memory.update(memory)
            if error is None:
                store.make_room(status)
            elif relinearize == NOTHING:
                raise error
            else:  # an old factor may be finite only where it was, and must not block the new ones
                relinearize = NOTHING

    def update(self, changes: Changes) -> Update:
        store, memory = self.store, dict(self.memory)
        staging = Staging(store, self.slot_of_serial, memory["has_priors"])
        try:
            stamps, leaving = self._stage(staging, changes)
            events, expired = staging.events, self.window.expired(stamps) if self.window else []
            leaving = [slot for slot in dict.fromkeys(leaving) if slot not in expired]
            events += [word for slot in expired for word in (LEAVE, slot)]
            if reorder := self._needs_reordering():
                events += [word for slot in self.order for word in (TOUCH, slot)]
            is_due = (
                not events or reorder or memory["updates"] + 1 >= self.settings.relinearize_every
            )
            if not events and not leaving:  # an empty update is a call to refine
                events = [word for slot in readings.unsettled(self) for word in (MOVE, slot)]
            is_due = is_due or self.settings.relinearize_threshold == 0
            count = self._run(staging, events, WHAT_IS_DUE if is_due else WHAT_IS_FREE, leaving)
            report = self._report(count, reorder, expired + leaving)
            outcome = self._outcome(staging, stamps, expired + leaving, is_due, reorder)
        except BaseException:
            if not store.counters[_CONFIRMED] and store.counters[_FIRST_PASS]:
                undo(*store.views())
            staging.undo()
            self.memory = memory
            raise
        try:
            self._confirm(outcome)
        except KeyboardInterrupt as interrupt:
            self._confirm(outcome)
            interrupt.add_note("The update had already taken effect.")
            raise
        store.give_back_factors(outcome.released)
        for family, _, slot in outcome.gone:
            family.free.append(slot)
        return report

    def _report(self, count: int, reordered: bool, gone: list[int]) -> Update:
        store = self.store
        work, counters = store.views()[1], store.counters
        touched = work.touched[: counters[COUNTER["touched"]]]
        is_relinearized = (
            store.variables["relinearized"].take(touched) >= counters[COUNTER["first_pass"]]
        )
        families = [live.family for live in store.families.values()]
        labels = (
            store.labels.take(touched, axis=0),
            is_relinearized,
            store.labels.take(gone, axis=0) if gone else store.labels[:0],
        )
        return Update(
            count, reordered, len(touched), counters[COUNTER["relinearized"]], families, *labels
        )

    def _outcome(
        self,
        staging: Staging,
        stamps: dict[int, float],
        leaving: list[int],
        was_due: bool,
        reordered: bool,
    ) -> _Outcome:
        store, memory, released, gone = self.store, dict(self.memory), staging.removed, []
        memory["step"] += bool(staging.created)
        memory["updates"] = 0 if was_due else memory["updates"] + 1
        if reordered or (not memory["fill_per_factor"] and store.counters[_FILL] > _LEAST_FILL):
            count = len(self.slot_of_serial) + len(staging.added)
            memory["fill_per_factor"] = max(store.counters[_FILL], _LEAST_FILL) / max(count, 1)
        if leaving:
            families, memory["has_priors"] = list(store.families.values()), True
            released = (
                released + store.views()[1].released[: store.counters[COUNTER["released"]]].tolist()
            )
            gone = [
                (families[store.labels.item(slot, 0)], store.labels.item(slot, 1), slot)
                for slot in leaving
            ]
        return _Outcome(staging, stamps, gone, released, memory)

    def _confirm(self, outcome: _Outcome) -> None:
        """Doing this twice is the same as doing it once, so Ctrl-C cannot leave it half done."""
        staging, stamps, gone, released, self.memory = outcome
        self.store.counters[_CONFIRMED], slot_of_serial = 1, self.slot_of_serial
        slot_of_serial.update(zip(staging.serials, staging.added, strict=True))
        for slot in released:
            if slot_of_serial.get(serial := self.store.factors.item(slot)[0]) == slot:
                del slot_of_serial[serial]
        for _, _, slot in staging.created:
            self.order[slot] = None
        for family, label, slot in gone:
            family.slots.pop(label, None)
            self.order.pop(slot, None)
        if self.window:
            self.window.advance(stamps, [slot for _, _, slot in gone])
