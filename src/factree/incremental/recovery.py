"""Takes back an update's passes, and cures what made one fail.

Each cure returns the exception to raise: `StartAgain`, or else the user's error.
"""

from factree.core.problem import Problem
from factree.errors import NumericalError
from factree.incremental import snapshot
from factree.incremental.staging import Staging
from factree.incremental.store import AT, Store
from factree.incremental.transaction import undo
from factree.nonlinear.evaluator import Evaluator


class StartAgain(Exception):
    pass


def start_again(store: Store) -> StartAgain:
    undo(*store.views())
    return StartAgain()


def cure_overflow(staging: Staging, slot: int) -> Exception:
    """A landmark that has receded until nothing measures it starts again from its guess."""
    store = staging.store
    family = list(store.families.values())[store.variables["family"][slot]]
    if family.space.manifold or slot in staging.placed or slot in staging.created:
        return NumericalError(
            f"The step of {snapshot.key_of(store, slot)} overflows. "
            "Check the new factors' units and noise."
        )
    again = start_again(store)
    guess = snapshot.block_columns(store, [slot], family.guess, family.space.size)[0]
    staging.place(family, slot, guess)
    return again


def cure_factors_not_finite(staging: Staging, kept_current: list[int]) -> Exception:
    """They may be finite at the estimates, or at the values that their landmarks started at.

    `kept_current` gains the variables that must move to their estimates in every pass.
    """
    store = staging.store
    culprits = store.views()[1].checked[: store.counters[AT.checked]].tolist()
    groups = list(store.groups.values())
    members = {
        slot: family
        for _, number, row, _ in store.factors_at(culprits).values()
        for family, slot in zip(
            groups[number].families, groups[number].members[row].tolist(), strict=True
        )
    }
    problem = Problem.of(snapshot.points_graph(store, list(members), culprits)[0])
    error = Evaluator(problem, problem.values, 1).blame()
    lagging = [
        slot
        for slot, family in members.items()
        if snapshot.block_columns(store, [slot], family.applied, family.space.dim).any()
    ]
    again = start_again(store)
    if lagging := [slot for slot in lagging if slot not in kept_current]:
        kept_current += lagging
        return again
    given = {*staging.placed, *staging.created}
    restarted = [s for s, f in members.items() if f.space.manifold is None and s not in given]
    if not restarted and not set(culprits) & set(staging.added.values()):
        restarted = [slot for slot in members if slot not in given]
    for slot in restarted:
        family = members[slot]
        start = family.guess if family.space.manifold is None else 0
        staging.place(
            family, slot, snapshot.block_columns(store, [slot], start, family.space.size)[0]
        )
    return again if restarted else error
