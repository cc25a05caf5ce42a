"""Admits the candidates that the smoother predicts, and notes what casts doubt on its verdicts."""

import itertools
import math

from factree.incremental.rejection import gate
from factree.incremental.rejection.kinds import Candidate, Name, names_in, with_squares
from factree.incremental.rejection.ledger import Ledger
from factree.incremental.rejection.schedule import Doubt, Schedule
from factree.robust.evidence import CROWD, SAFE_RISK

_MOST_ROUNDS = 8  # of admitting and expelling; what is still open is left to a review
_AGES_RETESTED = (4, 16, 64, 256)  # in updates, of a closure that waits for support
_MOST_MISSES = 3  # of one variable in a row, before the factors that placed it are doubted


class Admission:
    def __init__(self, ledger: Ledger, schedule: Schedule) -> None:
        self._ledger = ledger
        self._schedule = schedule
        self._has_lag = ledger.engine.window is not None

    def record_kept(self, candidate: Candidate, score: float) -> None:
        sensor = candidate.kind.sensor
        if candidate.kind.is_fix:
            sensor.note_reading(list(candidate.factor.numbers))
        sensor.record_kept(score)
        sensor.follow_scatter(has_lag=self._has_lag)
        if score > sensor.scale * sensor.limit:
            is_news = sensor.excesses > sensor.most_excesses
            self._schedule.raise_doubt(Doubt.CONTRADICTED if is_news else Doubt.POSSIBLE)
        self._ledger.note_sighting(candidate.factor)

    def _record_rejected(self, outcome: gate.Outcome) -> None:
        ledger = self._ledger
        _, factor, kind = outcome.candidate
        sensor = kind.sensor
        if kind.is_fix:
            sensor.note_reading(list(factor.numbers))
        sensor.record_rejected(outcome.score, outcome.residual, outcome.variance)
        sensor.follow_scatter(has_lag=self._has_lag)
        is_news = sensor.run > sensor.longest_run
        is_news |= sensor.is_near_miss(outcome.score) and sensor.excesses > sensor.most_excesses
        if sensor.is_closure:  # only a review finds out how many false ones come together
            is_news |= sensor.support == 1 and len(ledger.rejected) == 2 * CROWD
        else:
            for name in names_in(factor):
                family, label = name
                if label != ledger.newest[family] or name in ledger.sole_sightings:
                    ledger.misses[name] = ledger.misses.get(name, 0) + 1
                    is_news |= ledger.misses[name] == _MOST_MISSES
        self._schedule.raise_doubt(Doubt.CONTRADICTED if is_news else Doubt.POSSIBLE)

    def _overrules_the_past(self, outcome: gate.Outcome) -> bool:
        """No review sees the whole of a run of rejections that has begun to leave the window."""
        ledger = self._ledger
        sensor = outcome.candidate.kind.sensor
        if sensor.is_closure or sensor.repeats < 2 or not ledger.engine.departed:
            return False
        present = sum(ledger.kinds.of(f).sensor is sensor for f in ledger.rejected.values())
        if sensor.repeats <= present or not gate.outweighs_the_past(outcome):
            return False
        sensor.overruling_gate = 2 * float(outcome.residual @ outcome.residual)
        return True

    def _with_support(self, outcome: gate.Outcome) -> list[Candidate]:
        """A vaguely predicted closure and those that agree with it, if they are enough."""
        closure = outcome.candidate
        support = closure.kind.sensor.support
        if support == 1:
            self.record_kept(closure, outcome.score)
            return [closure]
        self._schedule.raise_doubt(Doubt.POSSIBLE)
        waiting = self._ledger.waiting
        waiting[closure.serial] = 0
        peers = [peer for peer in self._ledger.candidates(waiting) if peer.kind is closure.kind]
        agreeing = gate.agreeing_with_last(peers[-2 * support :]) if len(peers) >= support else []
        return agreeing if len(agreeing) >= support else []

    def _confirmed_by(self, fix: Candidate) -> list[Candidate]:
        """The fixes before it that passed the gate, but waited for confirmation."""
        ledger = self._ledger
        sensor = fix.kind.sensor
        if not (sensor.repeats and sensor.began_within_gate):
            return []
        earlier = (
            serial
            for serial, factor in reversed(ledger.rejected.items())
            if serial < fix.serial and ledger.kinds.of(factor).sensor is sensor
        )
        return ledger.candidates(itertools.islice(earlier, sensor.repeats))

    def _test(self, held: list[Candidate]) -> tuple[list[Candidate], list[Candidate]]:
        """Those to admit, and those to test again after that. The others stay rejected."""
        waiting = self._ledger.waiting
        admitted = []
        vague = []
        confirmed = []
        for outcome in gate.judge_each(held):
            candidate = outcome.candidate
            if not outcome.passes or gate.needs_confirmation(outcome):
                if waiting.pop(candidate.serial, None) is None:
                    self._record_rejected(outcome)
                if self._overrules_the_past(outcome):
                    admitted.append(candidate)
            elif outcome.log_variance == math.inf:
                admitted.append(candidate)
            elif not (candidate.kind.sensor.is_closure and outcome.may_be_chance):
                confirmed += self._confirmed_by(candidate)
                self.record_kept(candidate, outcome.score)
                admitted.append(candidate)
                if candidate.kind.is_fix and outcome.log_variance > SAFE_RISK:
                    candidate.kind.sensor.begin_probation()
            elif candidate.serial not in waiting:
                vague.append(outcome)
        # The likeliest goes first, and alone, since it sharpens the predictions of the others.
        vague.sort(key=lambda own: own.score + len(own.residual) * own.log_variance)
        again = []
        while vague and not admitted:
            if admitted := self._with_support(vague.pop(0)):
                again = self._ledger.candidates(waiting)
        return admitted, [outcome.candidate for outcome in vague] + again + confirmed

    def _misfits(self, entered: list[Candidate]) -> list[Candidate]:
        """Only the worst, since those make their true neighbours look bad too."""
        excesses = []
        for candidate, square in with_squares(entered, {}):
            sensor = candidate.kind.sensor
            widest = max(sensor.gate, sensor.limit, sensor.overruling_gate)
            excesses.append((square / widest, candidate))
        least = max(1, max(excesses)[0] / 3)
        return [candidate for excess, candidate in excesses if excess >= least]

    def _exchange_sole_sighting(self, name: Name, rival: Candidate) -> None:
        """A sole sighting only places its landmark. Put the rival there, and test the rest."""
        ledger = self._ledger
        serial = ledger.sole_sightings[name]
        sole = ledger.kept_factor(serial)
        if sole is None or name not in names_in(sole):  # it has left, or was replaced
            return
        if ledger.kinds.of(sole).sensor is not rival.kind.sensor:
            return
        if ledger.change_verdicts([rival.serial], {serial: sole}):
            ledger.sole_sightings[name] = rival.serial
            ledger.misses[name] = 1
            outcomes = gate.judge_each(ledger.rejected_on(name))
            if agreeing := [outcome.candidate.serial for outcome in outcomes if outcome.passes]:
                ledger.change_verdicts(agreeing, {})

    def doubt_sole_sightings(self, tested: list[Candidate]) -> None:
        """A false first sighting would lock out all the true ones. Two of those outvote it."""
        ledger = self._ledger
        for candidate in tested if ledger.sole_sightings else ():
            for name in names_in(candidate.factor):
                is_outvoted = name in ledger.sole_sightings and ledger.misses.get(name, 0) > 1
                if is_outvoted and candidate.serial in ledger.rejected:
                    self._exchange_sole_sighting(name, candidate)

    def due_for_retest(self) -> list[Candidate]:
        """The map may have sharpened since they began to wait. Call it once in an update."""
        ledger = self._ledger
        oldest = _AGES_RETESTED[-1]
        ledger.waiting = {k: age + 1 for k, age in ledger.waiting.items() if age < oldest}
        return ledger.candidates(k for k, age in ledger.waiting.items() if age in _AGES_RETESTED)

    def settle(self, held: list[Candidate], unchecked: list[Candidate]) -> None:
        """Factors that passed one by one, or entered untested, may yet contradict each other."""
        ledger = self._ledger
        expelled: set[int] = set()
        for _ in range(_MOST_ROUNDS):
            unchecked = [c for c in unchecked if c.serial in ledger.engine.slot_of_serial]
            if len(unchecked) > 1 and (misfits := self._misfits(unchecked)):
                self._schedule.raise_doubt(Doubt.POSSIBLE)
                if ledger.change_verdicts([], {c.serial: c.factor for c in misfits}):
                    held = held + [c for c in misfits if c.serial not in expelled]
                    expelled.update(c.serial for c in misfits)
                    continue
            admitted, held = self._test([c for c in held if c.serial in ledger.rejected])
            if not admitted:
                return
            if not ledger.change_verdicts([c.serial for c in admitted], {}):
                break
            unchecked += admitted
        self._schedule.raise_doubt(Doubt.CONTRADICTED)
