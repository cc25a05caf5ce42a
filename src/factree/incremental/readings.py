"""What an update needs to know of the tree beyond its kernels: costs, causes, and the dog-leg."""

import math
from typing import TYPE_CHECKING, cast

import numpy as np

from factree.batch.methods import DogLeg
from factree.batch.system import Step, System
from factree.elimination.graph import NONE, Indices
from factree.elimination.ranges import spans_of
from factree.errors import NumericalError
from factree.incremental import queries, snapshot, state
from factree.incremental.staging import Staging
from factree.incremental.store import COUNTER, Store
from factree.linear import records
from factree.linear.front import Floats
from factree.model.linearization import Evaluator
from factree.model.problem import Problem
from factree.trace.launch import Launch, Port

if TYPE_CHECKING:
    from factree.incremental.engine import Engine

_REFINE_TO = 0.01  # of the threshold, in an empty update
_MOST_SHORTENINGS = 30


def _live(store: Store) -> Indices:
    """The variables in the tree, by family and then in order of creation."""
    slots = np.array([slot for f in store.families.values() for slot in f.slots.values()], np.int32)
    return slots.compress(store.variables["clique"][slots] != NONE)


def unsettled(engine: "Engine") -> list[int]:
    store, slots = engine.store, _live(engine.store)
    steps = store.numbers[snapshot.step_places(store, slots)]
    is_large = abs(steps) > _REFINE_TO * engine.settings.relinearize_threshold
    return list(dict.fromkeys(slots.repeat(store.variables["dim"][slots])[is_large].tolist()))


class Costs:
    """The cost at the estimates, summed so that the order of the slots does not matter."""

    def __init__(self, store: Store) -> None:
        self._store, self._slots = store, _live(store)
        self.cliques = snapshot.walk(store, self._slots.tolist())
        self._priors = self.cliques[store.cliques["frontal_count"][self.cliques] == 0]
        own = store.cliques[self.cliques]
        starts = own["lists"] + own["frontal_count"] + own["separator_count"]
        factors = store.factors[store.ints[spans_of(starts, own["factor_count"])]]
        self._launch, self._parts = Launch(), []
        for group in store.groups.values():
            rows = np.ascontiguousarray(factors["row"][factors["group"] == group.number])
            ports = [*group.ports(store.numbers, at_estimates=True), Port(group.costs)]
            self._launch.add(group.form.kernel("cost"), ports, rows)
            self._parts.append((group.costs, rows))

    def __call__(self) -> float:
        tree, work = self._store.views()
        queries.estimate(tree.variables, tree.families, tree.numbers, self._slots)
        self._launch.run()
        terms = np.concatenate(
            [
                [queries.prior_cost(tree, work, self._priors)],
                *(c[rows, 0] for c, rows in self._parts),
            ]
        )
        return (
            math.fsum(terms.tolist())
            if np.isfinite(terms).all() and terms.max() < 1e290
            else math.inf
        )


class _Model:
    """As much of a `System` as `DogLeg` asks for, about the points of linearisation."""

    def __init__(self, store: Store, cliques: Indices) -> None:
        self._store, self._cliques = store, cliques
        self.places = snapshot.step_places(store, _live(store))
        self._newton = store.numbers[self.places]
        self._gradient = -self._times(self._newton)

    def _times(self, vector: Floats) -> Floats:
        x, product = np.zeros((2, len(self._store.numbers)))
        x[self.places] = vector
        queries.times_information(*self._store.views(), self._cliques, x, product)
        return np.where(self._newton == 0, 0.0, product[self.places])  # zero if it is held

    def solve(self, _damping: float) -> Step:
        return Step(self._newton, -self.dot(self._gradient, self._newton) / 2, True)

    def gradient(self) -> Floats:
        return self._gradient

    def scale(self) -> Floats:
        return np.ones(len(self._newton))

    def curvature(self, vector: Floats) -> float:
        return self.dot(vector, self._times(vector))

    dot = staticmethod(records.dot)


def shorten_step(engine: "Engine") -> None:
    """Replace the steps by a dog-leg that lowers the cost (Rosen, Kaess and Leonard, 2014)."""
    store, costs = engine.store, Costs(engine.store)
    model = _Model(store, costs.cliques)
    method = DogLeg(cast(System, model), engine.memory["radius"])
    queries.journal_steps(*store.views(), _live(store))
    store.numbers[model.places] = 0.0
    before = costs()
    for _ in range(_MOST_SHORTENINGS):
        step = method.propose()
        store.numbers[model.places] = step.vector
        decrease = before - costs()
        if step.decrease <= 1e-12 * before and math.isfinite(decrease):  # too small to judge
            return
        if decrease > 0:
            method.succeeded(step, decrease / step.decrease)
            engine.memory["radius"] = method.radius
            return
        method.failed(step)
    store.numbers[model.places] = 0.0


def failure(engine: "Engine", status: int, culprit: int) -> NumericalError:
    """Before the update is undone."""
    store = engine.store
    if status == state.STEP_NOT_FINITE:
        variable = snapshot.key_of(store, culprit)
        return NumericalError(
            f"The step of {variable} overflows. Check the new factors' units and noise."
        )
    group = list(store.groups.values())[store.factors["group"][culprit]]
    members = list(dict.fromkeys(group.members[store.factors["row"][culprit]].tolist()))
    problem = Problem.of(snapshot.points_graph(store, members, [culprit])[0])
    return Evaluator(problem, problem.values, 1).blame()


def _is_free_alone(store: Store, slot: int) -> bool:
    _, _, size, dim, *_ = store.variables[["block", "family", "size", "dim"]].item(slot)
    block, start = np.zeros((dim, dim)), store.blocks[slot] + size + 2 * dim
    queries.own_information(*store.views(), slot, block)
    moves = store.numbers[start : start + dim] == 0
    block = block[moves][:, moves]
    scale = np.sqrt(block.diagonal()) + 1e-150
    return bool(np.linalg.eigvalsh(block / scale / scale[:, np.newaxis])[0] < 1e-11)


def explain_weak_pivots(engine: "Engine", staging: Staging) -> None:
    """Let variables that lack measurements of their own wait, and refuse any other free direction.

    One exception: after a long run on relative measurements alone, what is left of the anchor is
    lost in rounding. The newest pose then keeps its guess, which is as good as any other value.
    """
    from factree.batch.diagnosis import diagnose, refusal

    store, memory = engine.store, engine.memory
    weak = store.views()[1].weak[: store.counters[COUNTER["weak"]]].tolist()
    joint = [
        slot
        for slot in weak
        if store.variables["clique"][slot] != NONE and not _is_free_alone(store, slot)
    ]
    store.counters[COUNTER["weak"]] = 0
    store.variables["weakened"][weak] = 0
    if len(joint) > memory["faint"] or (joint and staging.loosens):
        problem = Problem.of(snapshot.as_graph(store, _live(store).tolist(), at_estimates=False))
        is_faded = memory["has_priors"] and not staging.loosens
        findings = [
            finding
            for finding in diagnose(problem, problem.values, 1, joint_only=True)
            if not (is_faded and finding.cause in ("gauge freedom", "bad scaling"))
        ]
        if findings:
            raise refusal(findings)
        memory["faint"] = len(joint)
    for slot in joint:
        store.numbers[store.blocks[slot] + state.IS_WAITING] = 0.0
