"""Feeds a whole graph to a smoother a pose at a time, as the robot would have met it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.between_factors import between_factors_of
from factree.core.factor import Factors
from factree.core.graph import Graph
from factree.core.hypotheses import plain_batches, with_batches
from factree.core.problem import Batch, Problem
from factree.core.rebuild import factors_from
from factree.core.variables import Keys
from factree.errors import InvalidValueError, UnderconstrainedError
from factree.geometry.manifold import LieGroup
from factree.incremental.smoother import Smoother
from factree.initialize.guesses import completed
from factree.runtime.arrays import NONE


class Arrival(NamedTuple):
    """How to guess a variable: `motion` applied to the estimate of `origin`, or else `value`."""

    keys: Keys
    value: Any
    origin: Keys | None
    motion: Any
    holds: list[int] | None  # the components to fix; None for all


class Measurement(NamedTuple):
    factor: Factors
    variables: list[Keys]
    batch: Batch  # of the graph's problem
    row: int


class Moment(NamedTuple):
    pose: Arrival
    landmarks: list[Arrival]  # those that it sees, new or not
    factors: list[Measurement]


def _odometry(problem: Problem, time: list[int]) -> dict[int, tuple[int, Any]]:
    """For each pose, the latest earlier one that it is measured from, and the motion from there."""
    found: dict[int, tuple[int, Any]] = {}
    for link in between_factors_of(with_batches(problem, plain_batches(problem.batches))):
        rows = np.broadcast_to(
            link.batch.columns.arguments[link.slot], (link.batch.count, link.space.size)
        )
        for a, b, row in zip(link.a.tolist(), link.b.tolist(), rows, strict=True):
            earlier, later = (a, b) if time[a] < time[b] else (b, a)
            latest = time[found[later][0]] if later in found else NONE
            if latest < time[earlier] < time[later]:
                motion = link.space.from_rows(row)
                found[later] = earlier, motion if earlier == a else motion.inverse()
    return found


def _first_sights(problem: Problem, time: NDArray[Any]) -> NDArray[Any]:
    """When each variable is first measured from a pose, or 0 if it never is."""
    first = np.full(len(time), len(time))
    for batch in problem.batches:
        members = np.array(batch.members())
        last = time[members].max(axis=0)
        for own in members[:, last != NONE]:
            np.minimum.at(first, own, last[last != NONE])
    first %= len(time)
    return first


def _moves_with(value: Any, pose: Any) -> bool:
    """A point or a pose does. A switch or a camera's intrinsics are nowhere in the map."""
    is_point = isinstance(value, np.ndarray) and value.shape == (pose.point_size,)
    return is_point or type(value) is type(pose)


def moments(graph: Graph) -> list[Moment]:
    """One for each pose, by id. A factor comes with its last pose, or with its variables."""
    problem = completed(Problem.of(graph))
    poses = problem.families.get("pose")
    if poses is None or not issubclass(poses.space.manifold or object, LieGroup):
        raise InvalidValueError("Only a graph with a family of poses named 'pose' can be replayed.")
    order = problem.select(poses.table.family)
    time = np.full(len(problem.flags), NONE)
    time[order] = np.arange(len(order))
    keys = problem.keys_of(np.arange(len(time), dtype=np.int32))
    families = problem.families.values()
    values = [f.space.from_rows(row) for f in families for row in f.rows_in(problem.values)]
    holds = [
        [] if f.held is None else np.flatnonzero(f.held[k]).tolist()
        for f in families
        for k in range(f.count)
    ]
    is_pinned = problem.pinned().tolist()

    def arrival(variable: int, origin: int = NONE, motion: Any = None) -> Arrival:
        if is_pinned[variable]:
            return Arrival(keys[variable], values[variable], None, None, holds[variable] or None)
        return Arrival(
            keys[variable], values[variable], None if origin == NONE else keys[origin], motion, []
        )

    odometry = _odometry(problem, time.tolist())
    script = [Moment(arrival(pose, *odometry.get(pose, ())), [], []) for pose in order.tolist()]
    first_sight = _first_sights(problem, time)
    times = time.tolist()
    for batch in problem.batches:
        factors = factors_from(batch).singles()
        members = np.column_stack(batch.members())
        residual = batch.form.residual
        rule = (
            residual.kind.guesses.get(residual.names[1])
            if residual.variable_slots == [0, 1]
            else None
        )
        for row, own in enumerate(members.tolist()):
            if (moment := max(map(times.__getitem__, own))) == NONE:
                moment = first_sight[own].max()
            variables = [keys[member] for member in own]
            script[moment].factors.append(Measurement(factors[row], variables, batch, row))
            for landmark in (member for member in own if times[member] == NONE):
                pose = int(order[moment])
                seen = values[landmark]
                if not _moves_with(seen, values[pose]):
                    script[moment].landmarks.append(arrival(landmark))
                    continue
                if rule is not None and own == [pose, landmark]:
                    pairs = zip(residual.spaces[2:], batch.columns.arguments[2:], strict=True)
                    seen = rule(
                        values[pose], *(space.from_rows(c[row % len(c)]) for space, c in pairs)
                    )
                script[moment].landmarks.append(
                    arrival(landmark, pose, values[pose].inverse() @ seen)
                )
    return script


class Replay:
    """With a lag, a factor on a pose that has left is skipped, and a landmark that has starts anew.

    Until the graph is anchored, as by its second position fix, poses wait for the next update.
    """

    def __init__(self, smoother: Smoother) -> None:
        self.smoother = smoother
        self.skipped = 0
        self.deferred = 0
        self._has_lag = smoother.engine.window is not None
        self._backlog: list[Moment] = []
        self._added: dict[Any, Measurement] = {}  # by serial
        self._error: UnderconstrainedError | None = None

    def _enter(self, moment: Moment) -> int:
        """Returns how many factors it skipped."""
        smoother = self.smoother
        skipped = 0
        for keys, value, origin, motion, holds in (moment.pose, *moment.landmarks):
            if keys is not moment.pose.keys and keys in smoother:
                smoother.keep(keys)
                continue
            is_relative = origin is not None and (not self._has_lag or origin in smoother)
            smoother.set(
                keys, smoother[origin] @ motion if origin is not None and is_relative else value
            )
            if holds != []:
                smoother.fix(keys, holds)
        for measurement in moment.factors:
            if self._has_lag and not all(keys in smoother for keys in measurement.variables):
                skipped += 1
            else:
                self._added[smoother.add(measurement.factor).serials] = measurement
        return skipped

    def play(self, moment: Moment) -> Any:
        """Update the smoother and return the newest pose, or None if it has to wait."""
        self._backlog.append(moment)
        skipped = sum(map(self._enter, self._backlog))
        try:
            self.smoother.update()
        except UnderconstrainedError as error:
            self.deferred = self.deferred + 1
            self._error = error
            return None
        self._backlog.clear()
        self.skipped += skipped
        return self.smoother[moment.pose.keys]

    def rejected(self) -> list[Batch]:
        """The graph's factors that the smoother now leaves out."""
        rows: dict[Batch, list[int]] = {}
        for handle in self.smoother.rejected:
            for serial in np.ravel(handle.serials).tolist():
                measurement = self._added[serial]
                rows.setdefault(measurement.batch, []).append(measurement.row)
        return [batch.take(np.sort(own)) for batch, own in rows.items()]

    def finish(self) -> None:
        """Raise if poses still wait."""
        if self._backlog and self._error:
            raise self._error
