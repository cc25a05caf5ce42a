"""Makes a lag wait while a fix that nothing could test is unconfirmed.

Once marginalised, a false fix cannot be taken back, and it would lock the true ones out. Such are a
sensor's first fixes, and the first after an outage.
"""

from collections.abc import Collection

from factree.incremental.readiness import MOST_OVERDUE
from factree.incremental.rejection.intake import Intake
from factree.incremental.rejection.kinds import Candidate
from factree.incremental.rejection.sensor import Sensor
from factree.incremental.window import Window


def first_fixes(intake: Intake) -> list[Candidate]:
    """Those of sensors that are not yet known to be sources of fixes."""
    passed = [candidate for candidate, _ in intake.passed]
    arrivals = (*intake.trusted, *passed, *intake.unchecked, *intake.held)
    return [c for c in arrivals if c.kind.sensor.fix_count < c.kind.fewest_fixes]


def begins_probation(fixes: list[Candidate]) -> bool:
    return any(
        sum(other.kind is kind for other in fixes) + kind.sensor.fix_count >= kind.fewest_fixes
        for kind in {fix.kind for fix in fixes}
    )


def count_fixes(fixes: list[Candidate]) -> None:
    for _, _, kind in fixes:
        kind.sensor.fix_count += 1
        if kind.sensor.fix_count == kind.fewest_fixes:
            kind.sensor.begin_probation()


def delay_window(window: Window, sensors: Collection[Sensor]) -> None:
    """A sensor may have fallen silent, so the wait has a limit."""
    window.is_delayed = False
    if any(sensor.probation for sensor in sensors):
        window.is_delayed = len(window.expired({})) <= MOST_OVERDUE
        for sensor in () if window.is_delayed else sensors:
            sensor.probation = 0
