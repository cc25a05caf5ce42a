"""Carries out an update: all of it, or none."""

import copy
import functools
import secrets
from collections import defaultdict

import numpy as np

from factree.autodiff.callbacks import raise_caught
from factree.core.untraced import refuse_finite_differences
from factree.incremental import equalities, queries, readiness, snapshot
from factree.incremental.changes import Changes
from factree.incremental.detach import DUE, FREE_MOVES, LARGE_PRIORS, RELINEARIZE, TOUCH
from factree.incremental.elimination import MOST_GROWTH
from factree.incremental.layout import FIXED
from factree.incremental.marginalization import learn_gauge, without_observers
from factree.incremental.memory import Memory
from factree.incremental.passes import Passes
from factree.incremental.settings import Settings, Update
from factree.incremental.staging import Name, Staging, events_for
from factree.incremental.step_control import tolerances_for
from factree.incremental.store import AT, Groups, Store
from factree.incremental.transaction import undo
from factree.incremental.window import IdRuns, Window

_FILL_GROWTH = 1.6  # for each factor, after which the whole tree is ordered anew
_LEAST_FILL = 50_000
# An empty update relinearises steps of over this many standard deviations, or this much of a
# given threshold.
_REFINE_TO = 1e-3, 0.01
_FACTORS_PER_STRICTNESS = 50
_MOST_STRICTNESS = 100
_GROWTH_FOR_CHOLESKY = MOST_GROWTH[0] / 1000
_LEAST_UPDATES_IN_ROOT_FORM = 50


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lineage = secrets.token_hex(8)  # which saved copies share, and so accept its handles
        self.store = Store()
        self.memory = Memory(is_root_form=settings.linear_solver == "qr")
        self.slot_of_serial: dict[int, int] = {}
        self.order: dict[int, Name] = {}  # the variables by slot, in order of creation
        self.departed: dict[str, IdRuns] = defaultdict(IdRuns)  # by family
        lag = settings.lag_seconds if settings.lag_steps is None else settings.lag_steps - 1
        self.window = None if lag is None else Window(lag)
        self._tolerances = functools.cache(
            lambda strictness: tolerances_for(settings, is_refining=False, strictness=strictness)
        )
        self._examined_groups: Groups = {}
        self._calibrated_groups: Groups = {}

    def _stage(self, staging: Staging, changes: Changes) -> tuple[dict[int, float], list[int]]:
        """Returns the new stamps by slot, and the slots that the caller asked to marginalise."""
        staging.set_values(changes.values)
        if changes.holds:
            staging.hold(changes.holds)
        if changes.bounds or self.store.has_bounds:
            staging.bound(changes)
        if changes.removals:
            staging.remove([self.slot_of_serial[serial] for serial in changes.removals])
        for factors, serials in changes.additions:
            (staging.add_single if type(serials) is int else staging.add)(factors, serials)
        for group in self.store.groups.values() if self.store.has_bounds else ():
            if any(family.is_bounded for family in group.families):
                refuse_finite_differences(group.form.residual)
        stamps = {}
        for (family, label), stamp in changes.stamps.items():
            stamps[staging.slot_of(family, label)] = stamp
        requested = []
        for keys in changes.leaving:
            requested += staging.slots_of(keys)
        return stamps, list(dict.fromkeys(requested)) if requested else requested

    def _unsettled(self) -> list[int]:
        """The variables whose steps an empty update has to take up."""
        threshold = self.settings.relinearize_threshold
        found = []
        for family in self.store.families.values():
            slots = list(family.slots.values())
            steps = abs(snapshot.block_columns(self.store, slots, family.step, family.space.dim))
            if threshold is None:
                information = snapshot.block_columns(
                    self.store, slots, family.information, family.space.dim
                )
                is_large = steps * np.sqrt(information) > _REFINE_TO[0] * self.memory.noise_scale
            else:
                is_large = steps > _REFINE_TO[1] * threshold
            found += np.compress(is_large.any(axis=1), slots).tolist()
        return found

    def _can_return_to_cholesky(self, memory: Memory) -> bool:
        """It looks at the whole tree, but so seldom that this costs each update a constant."""
        memory.updates_in_root_form += 1
        if memory.updates_in_root_form < max(_LEAST_UPDATES_IN_ROOT_FORM, len(self.order)):
            return False
        memory.updates_in_root_form = 0
        homes = self.store.variables["clique"][list(self.order)]
        return bool(self.store.cliques["growth"][homes].max(initial=0) < _GROWTH_FOR_CHOLESKY)

    def _strictness(self) -> float:
        """Small errors of one sign add up on a variable that many factors share, as a calibration
        does, faster than its standard deviation shrinks."""
        most_shared = 0
        for name, family in self.store.families.items():
            if family.slots and name not in self.departed:
                holds = self.store.blocks[next(iter(family.slots.values()))] + family.holds
                if self.store.numbers[holds] != FIXED:
                    most_shared = max(most_shared, self.memory.serial // len(family.slots))
        return float(min(max(most_shared // _FACTORS_PER_STRICTNESS, 1), _MOST_STRICTNESS))

    def _ready_to_leave(self, expired: list[int], staging: Staging, window: Window) -> list[int]:
        store = self.store
        may_wait = len(expired) <= readiness.MOST_OVERDUE
        if (
            may_wait
            and not self.departed
            and readiness.lacks_attitude(store, expired, staging.created)
        ):
            return []
        if may_wait and self._calibrated_groups is not store.groups:
            factors = [*self.slot_of_serial.values(), *staging.added.values()]
            if readiness.lacks_calibration(store, factors, window.is_permanent):
                return []
        return without_observers(store, expired, window.is_permanent)

    def _prepare(
        self, staging: Staging, memory: Memory, any_leaves: bool
    ) -> tuple[Passes, int, bool]:
        """Returns the passes, what the first relinearises, and whether all is ordered anew."""
        settings = self.settings
        is_empty = not staging.events and not any_leaves
        most_fill = memory.fill_per_factor * _FILL_GROWTH * len(self.slot_of_serial)
        reorders = 0 < most_fill < self.store.counters[AT.fill]
        if settings.linear_solver == "qr" or self.store.has_equalities:
            memory.is_root_form = True
        elif memory.is_root_form and self._can_return_to_cholesky(memory):
            memory.is_root_form = False
        if reorders or memory.is_root_form != self.memory.is_root_form:
            staging.events += events_for(TOUCH, self.order)
        tolerances = self._tolerances(memory.strictness)
        if is_empty:
            staging.events += events_for(RELINEARIZE, self._unsettled())
            tolerances = tolerances_for(settings, is_refining=True)
        memory.updates_since_due += 1
        relinearize = FREE_MOVES
        is_time = memory.updates_since_due >= settings.relinearize_every
        if is_time or is_empty or reorders or settings.relinearize_threshold == 0:
            memory.updates_since_due = 0
            memory.strictness = self._strictness()
            relinearize |= DUE | LARGE_PRIORS
        elif any_leaves and settings.relinearize_threshold is None:
            relinearize |= DUE  # before its errors are kept for good
        return Passes(staging, settings, memory, tolerances), relinearize, reorders

    def update(self, changes: Changes) -> Update:
        store = self.store
        staging = Staging(store, self.slot_of_serial)
        memory = self.memory.copy()
        gauge = store.gauge
        try:
            stamps, requested = self._stage(staging, changes)
            if store.has_equalities:
                live = self.slot_of_serial.values()
                memory.information = equalities.weigh(staging, live, memory.information)
            expired = self.window.expired(stamps) if self.window else []
            if requested:
                expired = [slot for slot in expired if slot not in set(requested)]
            if (expired or requested) and self._examined_groups is not store.groups:
                store.gauge = copy.deepcopy(gauge)
                learn_gauge(store, [*self.slot_of_serial.values(), *staging.added.values()])
            if expired and self.window and len(store.families) > 1:
                expired = self._ready_to_leave(expired, staging, self.window)
            passes, relinearize, reorders = self._prepare(
                staging, memory, bool(expired or requested)
            )
            iterations = passes.run(relinearize, expired, requested)
            raise_caught()
            self._remember(memory, staging, passes, reorders)
            gone = passes.departure.variables
            names = [staging.created.get(slot) or self.order[slot] for slot in gone]
            freed = staging.removed
            if gone:
                marginalized = store.views()[1].released[: store.counters[AT.released]].tolist()
                freed = freed + marginalized + passes.departure.discarded_factors
            released = store.factors_at(freed)
            report = self._report(iterations, reorders, passes, names)
        except BaseException:
            if not store.counters[AT.is_confirmed] and store.counters[AT.first_pass]:
                undo(*store.views())
            if store.gauge is not gauge:
                store.forget_gauge(gauge)
                self._examined_groups = {}
            staging.undo()
            raise_caught()  # in the place of what its NaN has led to
            raise
        try:
            self._confirm(staging, memory, stamps, gone, released)
        except KeyboardInterrupt as interrupt:
            self._confirm(staging, memory, stamps, gone, released)
            interrupt.add_note("The update had already taken effect.")
            raise
        if store.gauge is not gauge:
            self._examined_groups = store.groups
        if gone:
            self._calibrated_groups = store.groups
        if released:
            store.give_back_factors(released)
        for place, slot in enumerate(gone):
            names[place][0].free.append(slot)
        return report

    def _report(self, iterations: int, reordered: bool, passes: Passes, gone: list[Name]) -> Update:
        store = self.store
        counters = store.counters
        rows = np.empty((counters[AT.touched], 3), np.uint64)
        touched = store.views()[1].touched
        queries.name_touched(store.variables, store.labels, touched, counters[AT.first_pass], rows)
        return Update(
            iterations,
            reordered,
            len(rows),
            counters[AT.relinearized],
            len(passes.departure.discarded_factors),
            store.numbered_families,
            rows,
            gone,
        )

    def _remember(self, memory: Memory, staging: Staging, passes: Passes, reordered: bool) -> None:
        fill = self.store.counters[AT.fill]
        memory.noise_scale = self.store.measures[AT.noise_scale]
        if staging.created:
            memory.step += 1
        if passes.has_iterated:  # and so has taken all that was due
            memory.updates_since_due = 0
        if not passes.is_settled:
            memory.updates_since_due = self.settings.relinearize_every
        if not memory.free_directions:
            memory.least_pivot = 0.0
        if reordered or (fill > _LEAST_FILL and not memory.fill_per_factor):
            count = len(self.slot_of_serial) + len(staging.added)
            memory.fill_per_factor = max(fill, _LEAST_FILL) / max(count, 1)

    def _confirm(
        self,
        staging: Staging,
        memory: Memory,
        stamps: dict[int, float],
        gone: list[int],
        released: dict[int, tuple[int, ...]],
    ) -> None:
        """Doing this twice is the same as doing it once, so Ctrl-C cannot leave it half done."""
        slot_of_serial = self.slot_of_serial
        self.store.counters[AT.is_confirmed] = 1
        self.memory = memory
        slot_of_serial.update(staging.added)
        for slot, (serial, *_) in released.items():
            if slot_of_serial.get(serial) == slot:
                del slot_of_serial[serial]
        self.order.update(staging.created)
        for slot in gone:
            if name := self.order.get(slot):
                family, label = name
                self.departed[family.family.name].add(label)
                family.slots.pop(label, None)
                del self.order[slot]
        if self.window:
            self.window.advance(stamps, gone)
