"""The kernels of an update: one or more passes, which stand once `is_confirmed` is set."""

from factree.incremental import arena, attach, detach, layout, model_check, rank
from factree.incremental.elimination import take_pieces
from factree.incremental.layout import OK, Tree, Work
from factree.incremental.model_check import Tolerances
from factree.incremental.ordering import find_cliques
from factree.incremental.substitution import substitute_back
from factree.runtime import thread_pool
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import wide, window

AS_HELPER = -1  # in the place of what to relinearise; a helper thread then needs no code of its own


@inline
def _begin_update(tree: Tree, work: Work) -> None:
    """Free what the last update retired, which saves its confirmation a call."""
    state = tree.state[0]
    for k in range(state.retired):
        arena.free_clique(tree, work.retired[k])
    state.first_pass = state.now
    state.is_confirmed = state.retired = state.fresh = state.journal = 0
    state.released = state.relinearized = state.touched = state.linearized = 0
    state.saved_fill = state.fill
    state.saved_held_pivots = state.held_pivots
    state.saved_imprecise_cliques = state.imprecise_cliques
    state.saved_due = state.due
    for k in range(state.due):
        work.saved_due[k] = tree.due[k]


@inline
def _drop_leaving_from_due(tree: Tree) -> None:
    kept = 0
    for k in range(tree.state[0].due):
        tree.due[kept] = tree.due[k]
        kept += tree.variables[tree.due[k]].clique != NONE
    tree.state[0].due = kept


@inline
def _run_pass(
    tree: Tree, work: Work, events: Indices, relinearize: int, tolerances: Tolerances
) -> None:
    state = tree.state[0]
    state.now += 1
    if state.first_pass == 0 or state.is_confirmed:
        _begin_update(tree, work)
    state.status = state.is_imprecise = state.rank_tested = 0
    state.top = state.orphans = state.locals = state.gathered = 0
    state.visited = state.visited_variables = state.checked = 0
    reaches_down = detach.take_events(tree, work, events)
    if relinearize & detach.DUE and state.due:
        detach.take_due(tree, work)
        reaches_down = True
    any_leaves = detach.take_leaving(tree, work, events)
    if state.status != OK:
        return
    detach.gather_top(tree, work, reaches_down or any_leaves, relinearize)
    if not (detach.move_points(tree, work, relinearize) and detach.linearize_top(tree, work)):
        return
    tested = window(work.rank_tested, 0, state.rank_tested)
    if len(tested) and not rank.hold_unmeasured(tree, work, tested):
        return
    found = find_cliques(tree, work)
    if state.status == OK and attach.make_cliques(tree, work, found):
        if any_leaves:
            _drop_leaving_from_due(tree)
        substitute_back(tree, work, tolerances)
        model_check.check_steps(tree, work, tolerances, model_check.ALL_BUT_WILD)


@kernel
def run_pass(
    tree: Tree, work: Work, events: Indices, relinearize: int, tolerances: Tolerances
) -> int:
    """Returns a status. After any but OK the caller must undo the update."""
    if relinearize == AS_HELPER:
        take_pieces(tree, work)
        return OK
    work.task_queue[thread_pool.IS_OPEN] = 1
    # The load decays so that it is about that of the last eight passes.
    work.task_queue[thread_pool.RECENT_LOAD] -= work.task_queue[thread_pool.RECENT_LOAD] >> 3
    _run_pass(tree, work, events, relinearize, tolerances)
    work.task_queue[thread_pool.IS_OPEN] = 0
    return wide(tree.state[0].status)


@inline
def _relink_retired(tree: Tree, work: Work) -> None:
    state = tree.state[0]
    for k in range(state.retired):
        old = tree.cliques[work.retired[k]]
        if old.marked < 0:
            arena.swap_child(tree, tree.cliques[old.parent], -1 - old.marked, work.retired[k])
            old.marked = 0
    for k in range(state.retired):
        if tree.cliques[work.retired[k]].born < state.first_pass:
            arena.link(tree, work.retired[k])


@kernel
def undo(tree: Tree, work: Work) -> None:
    """Take back the passes since the last confirmation."""
    state = tree.state[0]
    if state.is_confirmed or state.first_pass == 0:
        return
    _relink_retired(tree, work)
    for k in range(state.fresh):
        arena.free_clique(tree, work.fresh[k])
    for k in range(state.touched):
        variable = tree.variables[work.touched[k]]
        variable.clique = NONE if variable.created >= state.first_pass else variable.clique
    while state.journal:
        start = wide(work.journal[state.journal - 2])
        count = wide(work.journal[state.journal - 1])
        state.journal -= count + 2
        for k in range(count):
            tree.numbers[start + k] = work.journal[state.journal + k]
    layout.linearize(tree, tree.groups, window(work.linearized, 0, state.linearized))
    state.fill = state.saved_fill
    state.held_pivots = state.saved_held_pivots
    state.imprecise_cliques = state.saved_imprecise_cliques
    state.due = state.saved_due
    for k in range(state.due):
        tree.due[k] = work.saved_due[k]
    state.first_pass = state.retired = state.fresh = 0
