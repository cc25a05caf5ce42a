"""What a directed graph says about independence. Nodes are numbers, and `parents` lists arcs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from factree.errors import CycleError

Arcs: TypeAlias = Sequence[Sequence[int]]


def children_of(parents: Arcs) -> list[list[int]]:
    children: list[list[int]] = [[] for _ in parents]
    for child, own in enumerate(parents):
        for parent in own:
            children[parent].append(child)
    return children


def parents_first(parents: Arcs, names: Sequence[str]) -> list[int]:
    """A topological order. A cycle is refused with its members."""
    children = children_of(parents)
    waiting = list(map(len, parents))
    order = [node for node, count in enumerate(waiting) if not count]
    for node in order:
        for child in children[node]:
            waiting[child] -= 1
            if not waiting[child]:
                order.append(child)
    if len(order) == len(parents):
        return order
    node = next(node for node, count in enumerate(waiting) if count)
    trail = dict[int, int]()
    while node not in trail:
        trail[node] = len(trail)
        node = next(parent for parent in parents[node] if waiting[parent])
    cycle = [names[member] for member in (node, *reversed(list(trail)[trail[node] :]))]
    shown = cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]]
    raise CycleError(f"A Bayes net has no cycles, but here is one: {' -> '.join(shown)}.")


def with_ancestors(parents: Arcs, nodes: Iterable[int]) -> set[int]:
    found = set(nodes)
    pending = list(found)
    while pending:
        for parent in parents[pending.pop()]:
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found


def reachable(parents: Arcs, sources: Iterable[int], given: set[int]) -> set[int]:
    """The ends of the active paths from `sources`, by the Bayes ball (Shachter, 1998)."""
    children = children_of(parents)
    reached = set()
    sent_up = set[int]()
    sent_down = set[int]()
    pending = [(source, True) for source in sources]
    while pending:
        node, from_child = pending.pop()
        reached.add(node)
        if from_child != (node in given) and node not in sent_up:
            sent_up.add(node)
            pending += [(parent, True) for parent in parents[node]]
        if node not in given and node not in sent_down:
            sent_down.add(node)
            pending += [(child, False) for child in children[node]]
    return reached - given


def _dead_ends(neighbours: Arcs, ends: set[int]) -> list[int]:
    """The nodes of the trees that hang off the rest, which no path between `ends` enters."""
    degrees = list(map(len, neighbours))
    dead = [node for node, degree in enumerate(degrees) if degree == 1 and node not in ends]
    for node in dead:
        for other in neighbours[node]:
            degrees[other] -= 1
            if degrees[other] == 1 and other not in ends:
                dead.append(other)
    return dead


def simple_paths(parents: Arcs, sources: Sequence[int], targets: set[int]) -> Iterator[list[int]]:
    """Every path from a source to a target with neither between, whichever way its arcs point.

    Only steps that can still reach a target are taken, so the wait for each path is bounded.
    """
    children = children_of(parents)
    neighbours = [[*own, *below] for own, below in zip(parents, children, strict=True)]
    barred = {*sources, *_dead_ends(neighbours, {*sources, *targets})}

    def steps(path: list[int]) -> list[int]:
        options = [node for node in neighbours[path[-1]] if node not in barred]
        if len(options) < 2:
            return options
        distance = dict.fromkeys(targets, 0)
        frontier = list(targets)
        for node in frontier:
            for other in neighbours[node]:
                if other not in distance and other not in barred:
                    distance[other] = distance[node] + 1
                    frontier.append(other)
        return sorted(filter(distance.__contains__, options), key=distance.__getitem__)[::-1]

    for source in sources:
        path = [source]
        pending = [steps(path)]
        while pending:
            if not pending[-1]:
                pending.pop()
                barred.discard(path.pop() if pending else -1)
            elif (node := pending[-1].pop()) in targets:
                yield [*path, node]
            else:
                path.append(node)
                barred.add(node)
                pending.append(steps(path))


def blocker(
    parents: Arcs, path: Sequence[int], given: set[int], opened: set[int]
) -> tuple[int, bool] | None:
    """The first node that blocks a path, and whether it is a collider there.

    `opened` is `given` with its ancestors.
    """
    for before, node, after in zip(path, path[1:], path[2:], strict=False):
        is_collider = before in parents[node] and after in parents[node]
        if node not in opened if is_collider else node in given:
            return node, is_collider
    return None


def moral_neighbours(parents: Arcs) -> list[set[int]]:
    neighbours: list[set[int]] = [set() for _ in parents]
    for child, own in enumerate(parents):
        for a, b in itertools.permutations([child, *own], 2):
            neighbours[a].add(b)
    return neighbours
