"""Starting values for variables that have none, from the measurements that reach them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factree.autodiff.expr import Tape, Term, where
from factree.autodiff.launch import Compiled, Launch, Port, argument_table, compile_program
from factree.autodiff.program import Program
from factree.core.between_factors import BetweenFactors, between_factors_of
from factree.core.hypotheses import has_hypotheses
from factree.core.odometry import trajectory_ranks
from factree.core.problem import Batch, Family, Problem
from factree.core.residual import Residual, call_traced, flatten
from factree.core.spanning_tree import SpanningTree
from factree.core.table import FIXED, HAS_VALUE
from factree.errors import MissingValueError, VariableTypeError
from factree.factors.motion import follow, reverse
from factree.geometry.manifold import LieGroup, Manifold
from factree.geometry.spaces import Space
from factree.runtime.arrays import NONE, Floats, Indices, Mask
from factree.symbolic.forest import Forest, grow_forest

NO_ROOTS = np.empty(0, np.int32)


def _stored(value: object, space: Space, what: str) -> list[Term]:
    if isinstance(value, LieGroup):
        value = value.normalized()
    terms = flatten(value.components if isinstance(value, Manifold) else value, what)
    if len(terms) != space.size or (space.manifold and not isinstance(value, space.manifold)):
        raise VariableTypeError(f"{what} must return {space}.")
    return terms


@functools.cache
def _chain_kernel(space: Space) -> Compiled:
    """Ports: the parent's value, the measurement, whether it is reversed, the child's value."""
    tape = Tape()
    parent = tape.inputs(0, space.size)
    measured = tape.inputs(1, space.size)
    backward = _stored(reverse(space.wrap(measured)), space, "inverse")
    motion = [where(tape.input(2, 0) > 0, *pair) for pair in zip(backward, measured, strict=True)]
    child = _stored(follow(space.wrap(parent), space.wrap(motion)), space, "composition")
    return compile_program(Program(3, [child], frozenset({0, 1, 2, 3}), sequential=True))


class Chains:
    """All the between factors on variables of one type, as one list of edges."""

    def __init__(self, problem: Problem, links: Sequence[BetweenFactors]) -> None:
        self.problem = problem
        self.links = links
        self.space = links[0].space
        self.a = np.concatenate([link.a for link in links])
        self.b = np.concatenate([link.b for link in links])

    @functools.cached_property
    def measured(self) -> Floats:
        columns = [
            np.broadcast_to(
                link.batch.columns.arguments[link.slot], (link.batch.count, self.space.size)
            )
            for link in self.links
        ]
        return np.ascontiguousarray(columns[0]) if len(columns) == 1 else np.concatenate(columns)

    def follow(self, forest: Forest, values: Floats) -> None:
        """Set the values of a forest's variables from their parents'. New roots are the origin."""
        starts = self.problem.first_numbers
        is_root = forest.parents == NONE
        if is_root.any():
            group = self.space.manifold
            origin = group.identity().params if group and issubclass(group, LieGroup) else 0.0
            numbers = starts[forest.variables[is_root], np.newaxis] + np.arange(self.space.size)
            values[numbers] = origin
            forest = Forest(*(column[~is_root] for column in forest))
        ports = [
            Port(values, starts.take(forest.parents)),
            Port(self.measured, forest.arcs >> 1),
            Port(np.array([0.0, 1.0]), forest.arcs & 1),
            Port(values, starts.take(forest.variables)),
        ]
        Launch().add(_chain_kernel(self.space), ports, len(forest.variables)).run()

    def anchors(self) -> Mask:
        """The variables that are pinned, and one in each connected part that has none."""
        anchors = self.problem.pinned()
        forest = grow_forest(self.a, self.b, anchors.copy(), self.root_order())
        anchors[forest.variables[forest.parents == NONE]] = True
        return anchors

    def root_order(self) -> Indices:
        """The preferred roots for a piece that nothing anchors: fixed variables, then low ids."""
        families = [f for f in self.problem.families.values() if f.space == self.space]
        by_id = [
            np.argsort(f.table.ids[: f.count], kind="stable") + f.variables.start for f in families
        ]
        order = np.concatenate(by_id).astype(np.int32)
        is_fixed = self.problem.flags[order] & FIXED != 0
        return np.concatenate([order[is_fixed], order[~is_fixed]])


def chains_of(problem: Problem, links: Sequence[BetweenFactors]) -> list[Chains]:
    spaces = dict.fromkeys(link.space for link in links)
    return [Chains(problem, [link for link in links if link.space == s]) for s in spaces]


class _Rule(NamedTuple):
    """A compiled guess. Its `argument` and `needs` count only the factor's variables."""

    code: Compiled
    argument: int
    needs: list[int]  # the arguments that it reads


def _rule(residual: Residual, argument: int) -> _Rule | None:
    slots = residual.variable_slots
    tape = Tape()
    slot = slots[argument]
    name = residual.names[slot]
    others = [
        space.wrap(tape.inputs(port, space.size))
        for port, space in enumerate(residual.signature.spaces)
        if port != slot
    ]
    what = f"the guess of `{name}` in {residual.name}"
    guess = call_traced(residual.kind.guesses[name], others, what)
    if residual.spaces[slot].manifold and not isinstance(guess, Manifold):
        return None  # a rule that gives a point says nothing of a pose's rotation
    ports = len(residual.spaces)
    stored = _stored(guess, residual.spaces[slot], what)
    program = Program(ports, [stored], frozenset({*slots, ports}))
    read = {node.place[0] for node in program.nodes if node.op == "input"}
    return _Rule(compile_program(program), argument, [k for k, s in enumerate(slots) if s in read])


def _rules(batch: Batch, known: Mask) -> Iterator[_Rule]:
    """The batch's rules for which some variable still has no value."""
    residual = batch.form.residual
    for argument, slot in enumerate(residual.variable_slots):
        family, rows = batch.variables[argument]
        if (
            residual.names[slot] in residual.kind.guesses
            and not known[family.variables][rows].all()
            and (rule := residual.derived(_rule, argument))
        ):
            yield rule


def _ports(batch: Batch, rule: _Rule, values: Floats) -> list[Port]:
    residual = batch.form.residual
    ports = batch.ports(values)[: len(residual.spaces)]
    return [*ports, ports[residual.variable_slots[rule.argument]]]


def _apply_guesses(batch: Batch, values: Floats, known: Mask, *, last_resort: bool) -> None:
    for rule in _rules(batch, known):
        if not (last_resort or rule.needs or len(batch.variables) == 1):
            continue  # it ignores the factor's other variables, so a neighbour may know better
        family, rows = batch.variables[rule.argument]
        usable = ~known[family.variables][rows]
        for other, other_rows in (batch.variables[argument] for argument in rule.needs):
            usable &= known[other.variables][other_rows]
        candidates = np.flatnonzero(usable)
        targets, firsts = np.unique(rows[candidates], return_index=True)
        if len(targets):
            chosen = candidates[firsts].astype(np.int32)
            Launch().add(rule.code, _ports(batch, rule, values), chosen).run()
            known[family.variables][targets] = True


def _is_recursive(batch: Batch, rule: _Rule) -> bool:
    family = batch.variables[rule.argument][0]
    return any(batch.variables[argument][0] is family for argument in rule.needs)


def reckoned_family(problem: Problem) -> Family | None:
    """A family whose missing values are guessed from each other, as in dead reckoning."""
    found = (
        batch.variables[rule.argument][0]
        for batch in problem.batches
        if batch.form.residual.kind.guesses and len(batch.variables) > 1
        for rule in _rules(batch, problem.flags & HAS_VALUE != 0)
        if _is_recursive(batch, rule)
    )
    return next(found, None)


def _propagate_guesses(problem: Problem, batch: Batch, values: Floats, known: Mask) -> None:
    """Follow recursive guesses along the trajectory, in one pass."""
    arguments = range(len(batch.variables))
    rules = list(_rules(batch, known))
    chained = [rule for rule in rules if _is_recursive(batch, rule)]
    if not chained:
        return
    from factree.initialize.propagation import sweep

    _apply_guesses(batch, values, known, last_resort=False)
    rules = [rule for rule in rules if rule.needs]
    tables = [np.array(argument_table(_ports(batch, rule, values)), np.int64) for rule in rules]
    calls = [
        (
            rule.code.address,
            table.ctypes.data,
            rule.argument,
            *np.isin(arguments, rule.needs),
        )
        for rule, table in zip(rules, tables, strict=True)
    ]
    ranks = trajectory_ranks(problem)[batch.members()[chained[0].argument]]
    order = np.argsort(ranks, kind="stable").astype(np.int32)
    sweep(np.array(calls, np.int64), np.column_stack(batch.members()), order, known.view(np.uint8))


def apply_guesses(
    problem: Problem, values: Floats, known: Mask, *, last_resort: bool = False
) -> None:
    """Give values to unknown variables by the factors' `guess` rules, and mark them known."""
    for batch in problem.batches:
        _apply_guesses(batch, values, known, last_resort=last_resort)
    for batch in problem.batches:
        if not batch.form.residual.has_function:  # a linear factor's vectors may start anywhere
            for family, rows in batch.variables:
                known[family.variables][rows] |= family.space.manifold is None


def complete(problem: Problem, chains: Sequence[Chains] | None) -> Floats:
    """The problem's values, with the missing ones derived unless `chains` is None."""
    known = problem.flags & HAS_VALUE != 0
    if known.all():
        return problem.values
    values = problem.values.copy()
    unset_anchors = problem.flags & (HAS_VALUE | FIXED) == FIXED
    needed = unset_anchors | (problem.structure.numbers != NONE)
    may_root = False
    count = np.count_nonzero(known)
    while chains is not None and (needed & ~known).any():
        apply_guesses(problem, values, known, last_resort=may_root)
        for chain in chains:
            forest = grow_forest(
                chain.a, chain.b, known, chain.root_order() if may_root else NO_ROOTS
            )
            chain.follow(forest, values)
            unset_anchors[forest.variables[forest.parents == NONE]] = False
        for batch in problem.batches:
            _propagate_guesses(problem, batch, values, known)
        before = count
        count = np.count_nonzero(known)
        if count == before and may_root:
            break
        may_root = count == before
    if unset_anchors.any() and chains is not None:
        raise MissingValueError(
            f"{problem.name_variables(unset_anchors)} is fixed but has no value. Call graph.set."
        )
    if (needed & ~known).any():
        why = "initialize=False derives none" if chains is None else "none follows from its factors"
        raise MissingValueError(
            f"{problem.name_variables(needed & ~known)} has no initial value, and {why}. "
            "Call graph.set."
        )
    return values


def completed(problem: Problem) -> Problem:
    """The problem with a value for every variable that takes part in it."""
    if not has_hypotheses(problem):
        return with_values(
            problem, complete(problem, chains_of(problem, between_factors_of(problem)))
        )
    trusted = completed(SpanningTree(problem).trusted())
    return with_values(problem, complete(replace(trusted, batches=problem.batches), []))


def with_values(problem: Problem, values: Floats) -> Problem:
    took_part = (problem.structure.numbers != NONE) | (problem.flags & FIXED != 0)
    return replace(problem, values=values, flags=problem.flags | took_part * np.uint8(HAS_VALUE))
