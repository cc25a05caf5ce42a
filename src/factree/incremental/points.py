"""Has the points of a bundle eliminated first, as the Schur solver does.

Points are the members of a family that outnumbers the others in the top, and that no factor or
prior joins to each other. Those with the same neighbours share a clique, so that one update of the
parent serves several.
"""

from typing import NamedTuple

from factree.incremental.layout import Tree, Work
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import window
from factree.symbolic.graph import Lists

LEAST_POINTS = 32
LEAST_RATIO = 3  # of points to the members of any other family
# A clique of points has about as many pivots as half its separator has rows, within these.
_LEAST_PIVOTS = 24
_MOST_PIVOTS = 96
_HASH_MASK = (1 << 31) - 1

# How a variable stands to the one before it in the order: its parent, or in one clique with it.
APART, FOLLOWS, JOINS = range(3)


class Points(NamedTuple):
    """All but `table` are indexed as the top's variables are."""

    leader: Indices  # the first point with the same neighbours; NONE for other variables
    next_alike: Indices
    signature: Indices  # a hash of the neighbours. A collision only makes a clique larger.
    row_count: Indices  # of the neighbours
    table: Indices  # of leaders, by signature


@subroutine
def outnumbering_family(tree: Tree, work: Work, counts: Indices) -> int:
    """NONE if the top has none. `counts` has a zero for each family."""
    for k in range(tree.state[0].locals):
        counts[tree.variables[work.locals[k]].family] += 1
    largest = 0
    for family in range(len(counts)):
        largest = family if counts[family] > counts[largest] else largest
    rival = 0
    for family in range(len(counts)):
        rival = rival if family == largest else max(rival, counts[family])
    return largest if rival and counts[largest] >= max(LEAST_POINTS, LEAST_RATIO * rival) else NONE


@inline
def _read_element(tree: Tree, work: Work, own: Indices, family: int, points: Points) -> None:
    """A variable that leaves joins its neighbours in a prior, so those that stay are no points."""
    now = tree.state[0].now
    count = signature = row_count = 0
    other_leaves = False
    for k in range(len(own)):
        variable = tree.variables[work.locals[own[k]]]
        if variable.family == family:
            count += 1
        else:
            other_leaves |= variable.left == now
            signature += ((own[k] + 1) * 0x9E3779B1 & _HASH_MASK) ** 2 >> 24
            row_count += variable.dim
    for k in range(len(own)):
        variable = tree.variables[work.locals[own[k]]]
        if variable.family == family:
            points.signature[own[k]] = (points.signature[own[k]] + signature) & _HASH_MASK
            points.row_count[own[k]] = min(points.row_count[own[k]] + row_count, 2 * _MOST_PIVOTS)
            if count > 1 or (other_leaves and variable.left != now):
                points.leader[own[k]] = NONE


@subroutine
def find_points(tree: Tree, work: Work, elements: Lists, family: int, points: Points) -> None:
    """`table` and `next_alike` start as NONE, and the counts and signatures as zero."""
    for k in range(len(points.leader)):
        variable = tree.variables[work.locals[k]]
        points.leader[k] = k if variable.family == family else NONE
        points.signature[k] = variable.left == tree.state[0].now
    for element in range(len(elements.start) - 1):
        first = elements.start[element]
        own = window(elements.items, first, elements.start[element + 1] - first)
        _read_element(tree, work, own, family, points)
    for k in range(len(points.leader)):
        if points.leader[k] == NONE:
            continue
        at = points.signature[k] % len(points.table)
        while points.table[at] != NONE and not _are_alike(tree, work, points, points.table[at], k):
            at = (at + 1) % len(points.table)
        if points.table[at] == NONE:
            points.table[at] = k
        else:
            points.leader[k] = leader = points.table[at]
            points.next_alike[k] = points.next_alike[leader]
            points.next_alike[leader] = k


@inline
def _are_alike(tree: Tree, work: Work, points: Points, first: int, second: int) -> bool:
    now = tree.state[0].now
    first_leaves = tree.variables[work.locals[first]].left == now
    second_leaves = tree.variables[work.locals[second]].left == now
    return bool(
        points.signature[first] == points.signature[second] and first_leaves == second_leaves
    )


@subroutine
def without_followers(elements: Lists, points: Points, kept: Lists) -> None:
    """Copy the elements, with those emptied whose point has a leader to stand for it."""
    end = 0
    for element in range(len(elements.start) - 1):
        first = end
        for at in range(elements.start[element], elements.start[element + 1]):
            variable = elements.items[at]
            if points.leader[variable] != NONE and points.leader[variable] != variable:
                end = first
                break
            kept.items[end] = variable
            end += 1
        kept.start[element + 1] = end


@subroutine
def gather_alike(
    tree: Tree, work: Work, points: Points, given: Indices, order: Indices, ties: Indices
) -> None:
    """Copy an order with each point after its leader, and say how each place is tied to the last.

    The points that leave form one chain, and so leave one prior.
    """
    now = tree.state[0].now
    place = pivots = 0
    last_point_leaves = False
    for at in range(len(given)):
        k = given[at]
        variable = tree.variables[work.locals[k]]
        leaves = variable.left == now
        if points.leader[k] == NONE:
            order[place] = k
            ties[place] = FOLLOWS if leaves and last_point_leaves else APART
            place += 1
            last_point_leaves = False
        elif points.leader[k] == k:
            most = _MOST_PIVOTS // 2 if leaves else max(points.row_count[k] // 2, _LEAST_PIVOTS)
            while k != NONE:
                is_tied = last_point_leaves if leaves else k != points.leader[k]
                joins = is_tied and pivots + variable.dim <= most
                ties[place] = JOINS if joins else FOLLOWS if is_tied and leaves else APART
                pivots = variable.dim + (pivots if joins else 0)
                order[place] = k
                place += 1
                last_point_leaves = leaves
                k = points.next_alike[k]
