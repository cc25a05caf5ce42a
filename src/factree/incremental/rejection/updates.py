"""An update of a robust smoother.

The caller's changes go in first, as one update of the engine, less the candidates that need a test.
Each later change of verdicts is another such update, so whatever stops them leaves a whole state.
"""

import contextlib
from typing import TYPE_CHECKING

from factree.errors import UnderconstrainedError, UnknownVariableError
from factree.incremental.changes import Changes
from factree.incremental.engine import Engine
from factree.incremental.rejection import probation
from factree.incremental.rejection.admission import Admission
from factree.incremental.rejection.departure import postpone_departure
from factree.incremental.rejection.intake import Intake
from factree.incremental.rejection.ledger import Ledger
from factree.incremental.rejection.review import is_reviewable, review
from factree.incremental.rejection.schedule import Doubt, Schedule
from factree.incremental.settings import Update
from factree.robust.sensors import FEWEST_TO_DOUBT_NOISE

if TYPE_CHECKING:
    from factree.incremental.smoother import Smoother

_HAS_TAKEN_EFFECT = "The update had already taken effect."


class Rejection:
    def __init__(self, engine: Engine, schedule: Schedule | None = None) -> None:
        self.ledger = Ledger(engine)
        self.schedule = schedule or Schedule()
        self._admission = Admission(self.ledger, self.schedule)

    def _enter(self, changes: Changes, intake: Intake, *, is_refining: bool) -> Update:
        changes.additions = list(intake.entering())
        if not (changes.additions or is_refining) and changes.is_empty():
            return Update.of_nothing()
        try:
            return self.ledger.engine.update(changes)
        except UnderconstrainedError:
            if not intake.held:
                raise
        intake.unchecked += intake.held  # as the first position fixes must
        intake.held = []
        return self._enter(changes, intake, is_refining=False)

    def _judge(self, changes: Changes, intake: Intake) -> None:
        ledger = self.ledger
        schedule = self.schedule
        schedule.earn(intake.count)
        if intake.has_candidates:
            schedule.raise_doubt(Doubt.UNREVIEWED)
        if ledger.rejected and (changes.removals or changes.holds):
            schedule.raise_doubt(Doubt.POSSIBLE)
        for candidate, score in intake.passed:
            self._admission.record_kept(candidate, score)
        held = intake.held + self._admission.due_for_retest() if ledger.waiting else intake.held
        # Where most of the graph is new, little is known that its factors could be tested against.
        is_bulk = len(held) >= FEWEST_TO_DOUBT_NOISE and 3 * intake.count > 2 * ledger.factor_count
        if is_bulk and schedule.can_answer_contradiction and is_reviewable(ledger):
            schedule.raise_doubt(Doubt.CONTRADICTED)
        elif held or intake.unchecked:
            self._admission.settle(held, intake.unchecked)
            self._admission.doubt_sole_sightings(held)

    def _review_if_due(self, smoother: "Smoother", *, is_refining: bool) -> None:
        count = self.ledger.factor_count
        if is_refining:
            self.schedule.earn_by_refining(count)
        if self.schedule.is_due(count, is_refining=is_refining) and is_reviewable(self.ledger):
            self.schedule.spend(count)
            review(smoother, self.ledger, keeps_waiting=not is_refining)

    def update(self, smoother: "Smoother", changes: Changes) -> Update:
        ledger = self.ledger
        engine = ledger.engine
        ledger.kinds.release_grids()
        first = Changes()
        vars(first).update(vars(changes))
        if changes.removals:
            first.removals = {k: None for k in changes.removals if k not in ledger.rejected}
        try:
            intake = Intake(changes, engine.store, ledger.kinds, ledger.newest)
        except KeyError:
            engine.update(first)  # which names the variable that it does not have
            raise
        is_refining = not changes.additions and changes.is_empty()
        fixes = []
        if window := engine.window:
            fixes = probation.first_fixes(intake)
            probation.delay_window(window, ledger.kinds.sensors.values())
            window.is_delayed |= probation.begins_probation(fixes)
        undecided = intake.held + intake.unchecked
        departure = postpone_departure(engine, first, undecided) if undecided else None
        memory = engine.memory  # which the engine replaces as an update takes effect
        has_entered = is_booked = False
        try:
            ledger.report = self._enter(first, intake, is_refining=is_refining)
            has_entered = True
            ledger.book(changes, intake)
            is_booked = True
            ledger.forget_marginalized(ledger.report)
            probation.count_fixes(fixes)
            self._judge(changes, intake)
            if self.schedule.doubt >= Doubt.POSSIBLE or is_refining:
                self._review_if_due(smoother, is_refining=is_refining)
            if departure:
                if window:
                    probation.delay_window(window, ledger.kinds.sensors.values())
                ledger.apply(departure)
        except BaseException as error:
            if has_entered or engine.memory is not memory:
                if _HAS_TAKEN_EFFECT not in getattr(error, "__notes__", ()):
                    error.add_note(_HAS_TAKEN_EFFECT)
                if not is_booked:
                    ledger.book(changes, intake)
                if departure and isinstance(error, KeyboardInterrupt):
                    with contextlib.suppress(UnknownVariableError):  # they had left already
                        engine.update(departure)
                ledger.reconcile()
                self.schedule.raise_doubt(Doubt.CONTRADICTED)
            raise
        return ledger.report
