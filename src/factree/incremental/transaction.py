"""The kernels of an update: one or more passes, which stand once `is_confirmed` is set."""

from factree.elimination.graph import NONE, Indices
from factree.incremental import attach, detach, state
from factree.incremental.attach import Thresholds
from factree.incremental.cliques import stand_by
from factree.incremental.reorder import find_cliques
from factree.incremental.state import OK, Tree, Work
from factree.jit import board
from factree.jit.kernel import direct, inline, kernel
from factree.jit.spans import spans, wide, window

# What a pass relinearises.
NOTHING, WHAT_IS_FREE, WHAT_IS_DUE = range(3)
STAND_BY = -1  # in its place: this is a helper, which then needs no code of its own


@inline
def _begin(t: Tree, w: Work) -> None:
    """Free what the last update retired, which saves its confirmation a call."""
    c = t.counters[0]
    for k in range(c.retired):
        state.free_clique(t, w.retired[k])
    c.is_confirmed = c.retired = c.fresh = c.journal = 0
    c.first_pass, c.saved_due, c.saved_panel_entries = c.now, c.due, c.panel_entries
    c.released = c.weak = c.relinearized = c.touched = 0
    for k in range(c.due):
        w.saved_due[k] = t.due[k]


@inline
def _drop_leaving_from_due(t: Tree) -> None:
    c, kept = t.counters[0], 0
    for k in range(c.due):
        t.due[kept] = t.due[k]
        kept += t.variables[t.due[k]].clique != NONE
    c.due = kept


@inline
def _pass(t: Tree, w: Work, events: Indices, relinearize: int, thresholds: Thresholds) -> int:
    c = t.counters[0]
    c.now += 1
    if c.first_pass == 0 or c.is_confirmed:
        _begin(t, w)
    c.status = c.top = c.orphans = c.locals = c.gathered = c.is_unsettled = 0
    if c.journal + 5 * len(t.numbers) > len(w.journal):
        return state.NEEDS_JOURNAL
    reaches_down = detach.take_events(t, w, events)
    if relinearize == WHAT_IS_DUE and c.due:
        detach.take_due(t, w)
        reaches_down = True
    reaches_down |= detach.take_leaving(t, w, events)
    if c.status != OK:
        return wide(c.status)
    detach.gather_top(t, w, reaches_down)
    if detach.move_points(t, w, relinearize != NOTHING) and detach.linearize_factors(
        t, window(w.gathered, 0, c.gathered)
    ):
        found = find_cliques(t, w)
        if c.status == OK and attach.make_cliques(t, w, found):
            if reaches_down:
                _drop_leaving_from_due(t)
            attach.substitute_back(t, w, thresholds)
    return wide(c.status)


@direct
@kernel
def run_pass(t: Tree, w: Work, events: Indices, relinearize: int, thresholds: Thresholds) -> int:
    """Returns a status. After any but OK the caller must undo the update."""
    t, w, events = spans((t, w, events))
    if relinearize == STAND_BY:
        stand_by(t, w)
        return OK
    w.board[board.IS_OPEN] = 1
    w.board[board.DEMAND] -= w.board[board.DEMAND] >> 3  # so it is about that of eight passes
    status = _pass(t, w, events, relinearize, thresholds)
    w.board[board.IS_OPEN] = 0
    return status


@kernel
def undo(t: Tree, w: Work) -> None:
    """Take back the passes since the last confirmation."""
    t, w = spans((t, w))
    c = t.counters[0]
    if c.is_confirmed or c.first_pass == 0:
        return
    for k in range(c.retired):
        old = t.cliques[w.retired[k]]
        if old.marked < 0:
            state.swap_child(t, t.cliques[old.parent], -1 - old.marked, w.retired[k])
            old.marked = 0
    for k in range(c.retired):
        if t.cliques[w.retired[k]].born < c.first_pass:
            state.link(t, w.retired[k])
    for k in range(c.fresh):
        state.free_clique(t, w.fresh[k])
    while c.journal:
        start, end = wide(w.journal[c.journal - 2]), wide(w.journal[c.journal - 1])
        c.journal -= end - start + 2
        for k in range(end - start):
            t.numbers[start + k] = w.journal[c.journal + k]
    c.due, c.panel_entries = c.saved_due, c.saved_panel_entries
    for k in range(c.due):
        t.due[k] = w.saved_due[k]
    c.first_pass = c.retired = c.fresh = 0
