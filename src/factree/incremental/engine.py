"""Carries out an update: all of it, or none."""

import functools
import math
from typing import Any

import numpy as np

from factree.incremental import queries, readings, state
from factree.incremental.attach import Thresholds
from factree.incremental.detach import LEAVE, MOVE, TOUCH
from factree.incremental.settings import Settings, Update
from factree.incremental.staging import Changes, Name, Staging
from factree.incremental.store import COUNTER, Store
from factree.incremental.transaction import (
    NOTHING,
    STAND_BY,
    WHAT_IS_DUE,
    WHAT_IS_FREE,
    run_pass,
    undo,
)
from factree.incremental.window import Window
from factree.jit import board, host

_NO_EVENTS = np.empty(0, np.int32)
_UNSETTLED, _WEAK, _FILL = map(COUNTER.__getitem__, ("is_unsettled", "weak", "panel_entries"))
_CONFIRMED, _FIRST_PASS = COUNTER["is_confirmed"], COUNTER["first_pass"]
_TOUCHED, _RELINEARIZED, _RELEASED = (COUNTER[k] for k in ("touched", "relinearized", "released"))

_REPEAT_FROM = 5  # times the threshold: a new factor's variable moved too far for one linear step
_LEAST_STEP = 1e-11
_MOST_THREADS, _DEMAND_FOR_HELP = 4, 2_000_000  # cycles of large fronts, in the last few passes
_LEAST_SHARED_FILL = 400_000  # a smaller tree is quicker in one core's cache
_FILL_GROWTH, _LEAST_FILL = 1.6, 50_000


class Engine:
    """`memory` holds what later updates depend on besides the tree, as plain numbers."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.store = settings, Store(settings.linear_solver == "qr")
        self.slot_of_serial: dict[int, int] = {}
        lag = settings.lag_seconds if settings.lag_steps is None else settings.lag_steps - 1
        self.window = None if lag is None else Window(lag)
        self.order: dict[int, Name] = {}  # the variables by slot, in order of creation
        self.memory: dict[str, Any] = {
            "serial": 0, "step": 0, "updates": 0, "fill_per_factor": 0.0,
            "radius": math.inf, "faint": 0, "has_priors": False,
        }  # fmt: skip
        threshold, is_dog_leg = float(settings.relinearize_threshold), settings.method == "dog-leg"
        propagate = 0.0 if is_dog_leg else float(settings.propagate_threshold)
        self._thresholds = Thresholds(
            threshold, propagate, max(_REPEAT_FROM * threshold, _LEAST_STEP)
        )

    def _stage(self, staging: Staging, changes: Changes) -> tuple[dict[int, float], list[int]]:
        """Returns the new stamps by slot, and the slots that the caller asked to marginalise."""
        staging.set_values(changes.values)
        if changes.holds:
            staging.hold(changes)
        if changes.removals:
            staging.remove(changes.removals)
        for factors, serials in changes.additions:
            (staging.add_single if type(serials) is int else staging.add)(factors, serials)
        stamps, leaving = {}, []
        for (family, label), stamp in changes.stamps.items():
            stamps[staging.slot_of(family, label)] = stamp
        for keys in changes.leaving:
            leaving += staging.slots_of(keys)
        return stamps, leaving

    def _passes(self, staging: Staging, relinearize: int, leaving: list[int]) -> tuple[int, int]:
        """Returns a status and the count of passes."""
        (tree, work), counters, settings = self.store.views(), self.store.counters, self.settings
        listed, count = np.array(staging.events, np.int32), 0
        if (
            counters[_FILL] > _LEAST_SHARED_FILL
            and work.board.item(board.DEMAND) > _DEMAND_FOR_HELP
            and not work.board.item(board.HELPERS)
        ):
            helping = functools.partial(run_pass, tree, work, listed, STAND_BY, self._thresholds)
            board.call_helpers(work.board, helping, min(host.thread_count(), _MOST_THREADS))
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
        self, staging: Staging, relinearize: int, leaving: list[int], memory: dict[str, Any]
    ) -> int:
        """Returns the count of passes. Each new attempt starts from `memory`."""
        store = self.store
        while True:
            status, count = self._passes(staging, relinearize, leaving)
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
        store, memory, settings = self.store, self.memory.copy(), self.settings
        staging = Staging(store, self.slot_of_serial, memory["has_priors"])
        try:
            stamps, leaving = self._stage(staging, changes)
            events, gone = staging.events, self.window.expired(stamps) if self.window else []
            for slot in gone:
                events += LEAVE, slot
            if leaving:
                gone += (leaving := [slot for slot in dict.fromkeys(leaving) if slot not in gone])
            most_fill = memory["fill_per_factor"] * _FILL_GROWTH * len(self.slot_of_serial)
            if reorder := 0 < most_fill < store.counters[_FILL]:
                events += [word for slot in self.order for word in (TOUCH, slot)]
            is_due = not events or reorder or memory["updates"] + 1 >= settings.relinearize_every
            if not events and not leaving:  # an empty update is a call to refine
                events += [word for slot in readings.unsettled(self) for word in (MOVE, slot)]
            is_due = is_due or settings.relinearize_threshold == 0
            count = self._run(staging, WHAT_IS_DUE if is_due else WHAT_IS_FREE, leaving, memory)
            self._remember(staging, is_due, reorder)
            names, freed = [], staging.removed
            if gone:
                self.memory["has_priors"] = True
                for slot in gone:
                    names.append(staging.created.get(slot) or self.order[slot])
                freed = freed + store.views()[1].released[: store.counters[_RELEASED]].tolist()
            released, report = store.factors_at(freed), self._report(count, reorder, names)
        except BaseException:
            if not store.counters[_CONFIRMED] and store.counters[_FIRST_PASS]:
                undo(*store.views())
            staging.undo()
            self.memory = memory
            raise
        try:
            self._confirm(staging, stamps, gone, released)
        except KeyboardInterrupt as interrupt:
            self._confirm(staging, stamps, gone, released)
            interrupt.add_note("The update had already taken effect.")
            raise
        if released:
            store.give_back_factors(released)
        for place, slot in enumerate(gone):
            names[place][0].free.append(slot)
        return report

    def _report(self, count: int, reordered: bool, gone: list[Name]) -> Update:
        store, counters = self.store, self.store.counters
        rows, touched = np.empty((counters[_TOUCHED], 3), np.uint64), store.views()[1].touched
        queries.name_touched(store.variables, store.labels, touched, counters[_FIRST_PASS], rows)
        families = store.numbered_families
        return Update(count, reordered, len(rows), counters[_RELINEARIZED], families, rows, gone)

    def _remember(self, staging: Staging, was_due: bool, reordered: bool) -> None:
        memory, fill = self.memory, self.store.counters[_FILL]
        if staging.created:
            memory["step"] += 1
        memory["updates"] = 0 if was_due else memory["updates"] + 1
        if reordered or (fill > _LEAST_FILL and not memory["fill_per_factor"]):
            count = len(self.slot_of_serial) + len(staging.added)
            memory["fill_per_factor"] = max(fill, _LEAST_FILL) / max(count, 1)

    def _confirm(
        self,
        staging: Staging,
        stamps: dict[int, float],
        gone: list[int],
        released: dict[int, tuple[int, ...]],
    ) -> None:
        """Doing this twice is the same as doing it once, so Ctrl-C cannot leave it half done."""
        store, slot_of_serial = self.store, self.slot_of_serial
        store.counters[_CONFIRMED] = 1
        slot_of_serial.update(staging.added)
        for slot, record in released.items():
            if slot_of_serial.get(record[0]) == slot:
                del slot_of_serial[record[0]]
        self.order.update(staging.created)
        for slot in gone:
            if name := self.order.get(slot):
                name[0].slots.pop(name[1], None)
                del self.order[slot]
        if self.window:
            self.window.advance(stamps, gone)
