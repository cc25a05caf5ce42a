"""Orders the detached top and finds its cliques, with the batch solver's own routines."""

from typing import NamedTuple

from factree.incremental import layout, points
from factree.incremental.layout import Tree, Work, members, separator
from factree.linear.merging import merge_in_place
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import window
from factree.symbolic import minimum_degree
from factree.symbolic.graph import Lists, counts_to_ends, prepend
from factree.symbolic.quotient import Quotient
from factree.symbolic.tree import CliqueTree, EliminationTree, Scratch, form_cliques, grow_tree

_LEAVING_POINT, _LEAVING, _POINT, _OTHER, _OBSERVED, _CREATED = range(6)
_HASH_BUCKETS = 1 << 10

# Merged cliques are quicker to eliminate but are detached whole, so small tops stay exact. So do
# thin ones once variables leave, since one that is alone in its leaf costs no elimination.
_MERGE_FROM_VARIABLES = 40
_MERGE_FROM_ROWS = 16


class _Pool(NamedTuple):
    """Hands out pieces of the scratch, in which the first word counts what is taken."""

    words: Indices


@subroutine
def _take(pool: _Pool, count: int, fill: int) -> Indices:
    piece = window(pool.words, pool.words[0], count)
    pool.words[0] += count
    for at in range(count):
        piece[at] = fill
    return piece


@inline
def _variables_of(tree: Tree, work: Work, element: int) -> Indices:
    """The top's factors come first, then its orphans."""
    state = tree.state[0]
    if element < state.gathered:
        return members(tree, tree.factors[work.gathered[element]])
    return separator(tree, tree.cliques[work.orphans[element - state.gathered]])


@inline
def _list_elements(tree: Tree, work: Work, pool: _Pool, size: int) -> Lists:
    state = tree.state[0]
    for k in range(state.locals):
        tree.variables[work.locals[k]].local = k
    elements = Lists(_take(pool, state.gathered + state.orphans + 1, 0), _take(pool, size, 0))
    at = 0
    for element in range(state.gathered + state.orphans):
        own = _variables_of(tree, work, element)
        first = at
        for k in range(len(own)):
            variable = tree.variables[own[k]]
            # `row` is free to say where a variable was last listed, which reveals repeats.
            if not (first <= variable.row < at and elements.items[variable.row] == variable.local):
                elements.items[at] = variable.local
                variable.row = at
                at += 1
        elements.start[element + 1] = at
    return elements


@inline
def _quotient_graph(elements: Lists, count: int, pool: _Pool) -> Lists:
    """Pairs are edges. Anything wider is an element, which costs its size and not its square."""
    start, items = elements
    graph = Lists(_take(pool, count + len(start), 0), _take(pool, 2 * len(items), 0))
    for filling in range(3):  # count; then fill in pairs, and before them the elements
        for element in range(len(start) - 1):
            size = start[element + 1] - start[element]
            for at in range(start[element], start[element + 1] if size > 1 else 0):
                if filling == 0:
                    graph.start[items[at]] += 1
                    graph.start[count + element] += size > 2
                elif filling == 1 and size == 2:
                    prepend(graph, items[at], items[2 * start[element] + 1 - at])
                elif filling == 2 and size > 2:
                    prepend(graph, items[at], count + element)
                    prepend(graph, count + element, items[at])
        if filling == 0:
            counts_to_ends(graph.start)
    return graph


@subroutine
def _order(
    tree: Tree, work: Work, elements: Lists, leaders: Indices, pool: _Pool, order: Indices
) -> int:
    """Those that leave come first, then points, and the newest last. Returns how many leave."""
    state = tree.state[0]
    count = len(order)
    total = leaving = 0
    weights = _take(pool, count, 0)
    groups = _take(pool, count, _OTHER)
    for k in range(count):
        variable = tree.variables[work.locals[k]]
        weights[k] = variable.dim
        total += variable.dim
        leaving += variable.left == state.now
        is_point = len(leaders) > 0 and leaders[k] != NONE
        if variable.left == state.now:
            groups[k] = _LEAVING_POINT if is_point else _LEAVING
        elif is_point:
            groups[k] = _POINT
        elif variable.created == state.now:
            groups[k] = _CREATED
        elif variable.observed >= state.first_pass:
            groups[k] = _OBSERVED
    graph = _quotient_graph(elements, count, pool)
    buckets = 1
    while buckets < min(2 * count, _HASH_BUCKETS):
        buckets *= 2
    quotient = Quotient(
        window(work.nodes, 0, len(graph.start) - 1),
        _take(pool, 2 * len(graph.items) + 3 * count, 0),
        _take(pool, total + 1, NONE),
        _take(pool, buckets, NONE),
        _take(pool, _CREATED + 1, NONE),
        _take(pool, len(graph.start), 0),
    )
    minimum_degree.order_into(quotient, graph, weights, groups, order)
    return leaving


@inline
def _find_points(tree: Tree, work: Work, elements: Lists, pool: _Pool) -> points.Points:
    """With empty arrays if no family outnumbers the others."""
    family = NONE
    if tree.state[0].locals > points.LEAST_POINTS:
        family = points.outnumbering_family(tree, work, _take(pool, len(tree.families), 0))
    count = 0 if family == NONE else tree.state[0].locals
    found = points.Points(
        _take(pool, count, NONE),
        _take(pool, count, NONE),
        _take(pool, count, 0),
        _take(pool, count, 0),
        _take(pool, 2 * count, NONE),
    )
    if count:
        points.find_points(tree, work, elements, family, found)
    return found


@inline
def _stars(elements: Lists, order: Indices, ties: Indices, position: Indices, pool: _Pool) -> Lists:
    """Each variable's earlier neighbours. An edge from an element's first variable to each other
    one fills in as the whole element does."""
    start, items = elements
    graph = Lists(_take(pool, len(order) + 1, 0), _take(pool, len(items) + len(ties), 0))
    for k in range(len(order)):
        position[order[k]] = k
    for k in range(len(ties)):
        graph.start[order[k]] += ties[k] != points.APART
    for at in range(start[len(start) - 1]):
        graph.start[items[at]] += 1
    counts_to_ends(graph.start)
    for element in range(len(start) - 1):
        first = len(order)
        for at in range(start[element], start[element + 1]):
            first = min(first, position[items[at]])
        for at in range(start[element], start[element + 1]):
            prepend(graph, items[at], order[first])
    for k in range(len(ties)):
        if ties[k] != points.APART:
            prepend(graph, order[k], order[k - 1])
    return graph


@subroutine
def find_cliques(tree: Tree, work: Work) -> CliqueTree:
    """Its factors are the top's factors and orphans. The status says if there was no room."""
    state = tree.state[0]
    pool = _Pool(work.pool)
    pool.words[0] = 1
    count = state.locals
    element_count = state.gathered + state.orphans
    size = unknowns = 0
    for element in range(element_count):
        size += len(_variables_of(tree, work, element))
    for k in range(count):
        unknowns += tree.variables[work.locals[k]].dim
    state.needed = 9 * size + 43 * count + 6 * element_count + unknowns + 2 * _HASH_BUCKETS
    state.needed += len(tree.families)
    empty = _take(pool, 0, 0)
    cliques = CliqueTree(
        empty, empty, empty, empty, empty, empty, Lists(empty, empty), Lists(empty, empty)
    )
    if state.needed > len(work.pool) or count + element_count > len(work.nodes):
        state.status = layout.NEEDS_POOL
        return cliques
    elements = _list_elements(tree, work, pool, size)
    order = _take(pool, count, 0)
    position = _take(pool, count, 0)
    sizes = _take(pool, count, 0)
    found = _find_points(tree, work, elements, pool)
    ties = _take(pool, len(found.leader), points.APART)
    if len(ties):
        fewer = Lists(_take(pool, len(elements.start), 0), _take(pool, size, 0))
        points.without_followers(elements, found, fewer)
        leaving = _order(tree, work, fewer, found.leader, pool, position)
        points.gather_alike(tree, work, found, position, order, ties)
    else:
        leaving = _order(tree, work, elements, found.leader, pool, order)
    graph = _stars(elements, order, ties, position, pool)
    shape = EliminationTree(
        order,
        position,
        _take(pool, count, 0),
        sizes,
        _take(pool, count, 0),
        _take(pool, count, 0),
        window(work.flags, 0, count),
    )
    for k in range(count):
        sizes[k] = tree.variables[work.locals[order[k]]].dim
    grow_tree(graph, shape, _take(pool, count, 0), 0, count * count)
    if count >= _MERGE_FROM_VARIABLES:
        least_rows = _MERGE_FROM_ROWS if state.gauge_code else 0
        merge_in_place(shape, least_rows, False, _take(pool, count, 0), _take(pool, count, 0))
    for k in range(1, len(ties)):
        if found.leader[order[k - 1]] != NONE:
            shape.joins_parent[k - 1] = ties[k] == points.JOINS
    clique_count = separator_total = 0
    for k in range(count):
        shape.joins_parent[k] &= k >= leaving or shape.parent[k] < leaving
        clique_count += not shape.joins_parent[k]
        separator_total += 0 if shape.joins_parent[k] else shape.separator_count[k]
    state.needed += separator_total
    if state.needed > len(work.pool):
        state.status = layout.NEEDS_POOL
        return cliques
    cliques = CliqueTree(
        _take(pool, count, 0),
        _take(pool, count, 0),
        _take(pool, clique_count + 1, 0),
        _take(pool, clique_count, 0),
        _take(pool, clique_count, 0),
        _take(pool, clique_count, 0),
        Lists(_take(pool, clique_count + 1, 0), _take(pool, separator_total, 0)),
        Lists(_take(pool, clique_count + 1, 0), _take(pool, element_count, 0)),
    )
    room = _take(pool, 8 * count, 0)
    scratch = Scratch(
        window(room, 0, count),
        window(room, count, count),
        window(room, 2 * count, count),
        window(room, 3 * count, count),
        window(room, 4 * count, count),
        window(room, 5 * count, count),
        window(room, 6 * count, count),
        window(room, 7 * count, count),
    )
    form_cliques(elements, graph, shape, cliques, scratch, _take(pool, element_count, 0))
    return cliques
