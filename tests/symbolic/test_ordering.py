"""Orderings and cliques against elimination carried out on sets."""

import sys

import numpy as np
import pytest

from factree.errors import MissingPackageError
from factree.symbolic import exact_degree, orderings
from factree.symbolic import minimum_degree as approximate
from factree.symbolic.graph import Lists, adjacency
from factree.symbolic.minimum_degree import minimum_degree
from factree.symbolic.orderings import BlockGraph, available_methods, cost_of, ordered_tree
from factree.symbolic.tree import clique_tree, elimination_tree


def graph_of(pairs, count):
    pairs = np.array(pairs, np.int32).reshape(-1, 2)
    factors = Lists(np.arange(0, pairs.size + 1, 2, dtype=np.int32), pairs.ravel())
    return factors, adjacency(factors, count)


def eliminate(pairs, count, order=None):
    """Each variable's separator, in the given order or by exact minimum degree."""
    neighbours = {variable: set() for variable in range(count)}
    for a, b in pairs:
        if a != b:
            neighbours[a].add(b)
            neighbours[b].add(a)
    separators = {}
    for step in range(count):
        pivot = min(neighbours, key=lambda v: len(neighbours[v])) if order is None else order[step]
        separators[pivot] = separator = neighbours.pop(pivot)
        for other in separator:
            neighbours[other] = (neighbours[other] | separator) - {other, pivot}
    return separators


def fill(separators):
    return sum(map(len, separators.values()))


def random_pairs(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 200))
    firsts = rng.integers(count, size=int(count * rng.uniform(0.3, 4)))
    seconds = (firsts + rng.integers(rng.choice([3, 12, 200]), size=len(firsts))) % count
    return np.column_stack([firsts, seconds]).tolist(), count


@pytest.mark.parametrize("seed", range(30))
def test_fill_is_near_exact_minimum_degree(seed):
    pairs, count = random_pairs(seed)
    order = minimum_degree(graph_of(pairs, count)[1], np.full(count, 3, np.int32)).tolist()
    assert sorted(order) == list(range(count))
    assert fill(eliminate(pairs, count, order)) <= 1.12 * fill(eliminate(pairs, count))


@pytest.mark.parametrize("seed", range(30))
def test_groups_come_in_turn_and_cliques_are_exact(seed):
    pairs, count = random_pairs(seed)
    rng = np.random.default_rng(seed)
    sizes, groups = (rng.integers(1, 5, count, np.int32) for _ in range(2))
    factors, graph = graph_of(pairs, count)
    order = minimum_degree(graph, sizes, groups)
    assert sorted(order) == list(range(count))
    assert (np.diff(groups[order]) >= 0).all()

    separators = eliminate(pairs, count, order.tolist())
    cliques = clique_tree(factors, graph, elimination_tree(graph, sizes, order))
    assert eliminate(pairs, count, cliques.order.tolist()) == separators
    found = []
    for clique in range(len(cliques.parent)):
        frontals = cliques.order[slice(*cliques.first_frontal[clique : clique + 2])].tolist()
        separator = cliques.order[
            cliques.separators.items[slice(*cliques.separators.start[clique : clique + 2])]
        ]
        found.append({*frontals, *separator.tolist()})
        assert found[-1] == {frontals[0]} | separators[frontals[0]]
    assert not any(a < b for a in found for b in found)


def test_a_hub_goes_last_and_a_tree_has_no_fill():
    count = 2000
    pairs = [(0, leaf) for leaf in range(1, 1500)] + [(k - 1, k) for k in range(1500, count)]
    order = minimum_degree(graph_of(pairs, count)[1], np.ones(count, np.int32)).tolist()
    assert order[-1] == 0
    assert fill(eliminate(pairs, count, order)) <= count - 1 + 501


def test_a_dense_fill_survives_compaction_of_the_workspace():
    count = 400
    pairs = np.random.default_rng(0).integers(count, size=(3 * count, 2)).tolist()
    order = minimum_degree(graph_of(pairs, count)[1], np.ones(count, np.int32)).tolist()
    assert fill(eliminate(pairs, count, order)) <= 1.1 * fill(eliminate(pairs, count))


@pytest.mark.parametrize("seed", range(20))
def test_every_method_keeps_its_groups_and_counts_its_fill(seed):
    pairs, count = random_pairs(seed)
    graph = BlockGraph(*graph_of(pairs, count), np.full(count, 2, np.int32))
    groups = np.random.default_rng(seed).integers(3, size=count, dtype=np.int32)
    exact = eliminate(pairs, count)
    assert ordered_tree(graph, "minimum-degree").order.tolist() == list(exact)
    for method in available_methods():
        assert (np.diff(groups[ordered_tree(graph, method, groups).order]) >= 0).all()
        tree = ordered_tree(graph, method)
        separators = eliminate(pairs, count, tree.order.tolist())
        cost = cost_of(graph, tree)
        assert cost.new_edges == fill(separators) - len(
            {frozenset(p) for p in pairs if p[0] != p[1]}
        )
        assert cost.entries == 4 * fill(separators) + 3 * count
        assert cost.largest_clique == 1 + max(map(len, separators.values()))
        if method != "natural":
            # Dissection adds fill on thin graphs, and COLAMD counts repeated factors twice.
            assert fill(separators) <= (1.6 if method in ("metis", "colamd") else 1.15) * fill(
                exact
            )


@pytest.mark.parametrize("method", available_methods())
def test_pausing_for_ctrl_c_changes_no_order(method, monkeypatch):
    def order_of(seed):
        pairs, count = random_pairs(seed)
        sizes, groups = np.random.default_rng(seed).integers(1, 5, (2, count), np.int32)
        return ordered_tree(BlockGraph(*graph_of(pairs, count), sizes), method, groups).order

    expected = list(map(order_of, seeds := range(10)))
    monkeypatch.setattr(approximate, "_WORK_PER_CALL", 0)
    monkeypatch.setattr(exact_degree, "_WORK_PER_CALL", 0)
    assert all(map(np.array_equal, map(order_of, seeds), expected))


def test_without_pymetis_auto_does_without_it_and_metis_is_refused(monkeypatch):
    pairs, count = random_pairs(3)
    graph = BlockGraph(*graph_of(pairs, count), np.full(count, 5000, np.int32))  # worth dissecting
    monkeypatch.setitem(sys.modules, "pymetis", None)
    monkeypatch.setattr(orderings, "available_methods", available_methods.__wrapped__)
    auto, amd, colamd = (
        cost_of(graph, ordered_tree(graph, method)).operations
        for method in ("auto", "amd", "colamd")
    )
    assert auto == min(amd, colamd)
    with pytest.raises(MissingPackageError, match="pip install pymetis"):
        ordered_tree(graph, "metis")
