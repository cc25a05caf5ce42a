"""Eliminates some or all variables of a linear graph with the solver's own frontal kernels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from factree.gaussian.blocks import Blocks, incidence
from factree.gaussian.index import VariableIndex
from factree.gaussian.triangle import Triangle
from factree.linear.analysis import block_graph
from factree.linear.cholesky import Cholesky, analyze
from factree.linear.export import export_rows
from factree.linear.qr import QR
from factree.linear.records import record_shapes, run_records, square_jacobians
from factree.runtime import host
from factree.runtime.arrays import NONE, Floats, Indices
from factree.symbolic.orderings import ordered_tree
from factree.symbolic.tree import clique_tree, cut_after


class Elimination:
    """`index` has the eliminated variables in their order, then the others that they touch."""

    def __init__(
        self,
        runs: Sequence[Blocks],
        index: VariableIndex,
        is_kept: NDArray[np.bool_],
        ordering: tuple[str, Indices | None],
        linear_solver: str,
    ) -> None:
        runs = [run for run in runs if run.sizes and len(run.members)]
        method, groups = ordering
        groups = np.zeros(len(index), np.int32) if groups is None else groups.copy()
        groups[is_kept] = groups.max(initial=0) + 1
        factors = incidence(runs, index)
        graph = block_graph(factors, index.sizes)
        tree = ordered_tree(graph, method, groups)
        self.count = len(index) - int(is_kept.sum())
        self.cliques = cliques = clique_tree(factors, graph.neighbours, cut_after(tree, self.count))
        self.is_eliminated = ~is_kept[cliques.order[cliques.first_frontal[:-1]]]
        self.index = VariableIndex(index.problem, index.members[tree.order])
        self.places = tree.position[cliques.order]  # in `index`, by the cliques' positions

        use_qr = linear_solver != "cholesky"
        heights = [run.matrices.shape[1] for run in runs if use_qr]
        shapes = record_shapes([(len(run.members), run.sizes) for run in runs], 1, heights)
        symbolic = analyze(
            cliques, factors, index.sizes, shapes, host.thread_count(), self.is_eliminated
        )
        self.factor = factor = (QR if use_qr else Cholesky)(symbolic)
        for number, run in enumerate(runs):
            records = run_records(shapes, factor.records.values, number)
            (count, height, width) = run.matrices.shape
            if use_qr:
                records[:] = run.matrices.reshape(count, -1)
            else:
                square_jacobians(
                    np.ascontiguousarray(run.matrices).reshape(count, -1), height, width, records
                )
        factor.pivoting.floors[:] = factor.diagonal() * factor.LEAST_PIVOT
        factor.factorize()

    def square_root(self) -> tuple[Triangle, Floats]:
        """R and d, with a row for each eliminated unknown, such that R steps = d at the optimum."""
        columns = self.index.columns(self.places)
        count = int(self.index.starts[self.count])
        starts, unknowns, entries, sides = export_rows(self.factor)
        rows = np.empty_like(columns)
        rows[columns] = np.arange(len(columns))
        rows = rows[:count]
        return Triangle(starts, unknowns, entries).take(rows, columns), -sides[rows]

    def left_over(self) -> list[Blocks]:
        """A factor on the kept variables for each connected part of the eliminated ones."""
        cliques = self.cliques
        members = self.index.members[self.places]
        sizes = self.index.sizes[self.places]
        is_top = self.factor.symbolic.layout.plan.fronts["parent"] == NONE
        by_shape: dict[tuple[tuple[int, ...], int], list[tuple[Indices, Floats]]] = {}
        for clique in np.flatnonzero(is_top & self.is_eliminated).tolist():
            separator = cliques.separators.items[
                slice(*cliques.separators.start[clique : clique + 2])
            ]
            if len(rows := self.factor.update_rows(clique)):
                shape = tuple(sizes[separator].tolist()), len(rows)
                by_shape.setdefault(shape, []).append((members[separator], rows))
        return [
            Blocks(
                np.array([m for m, _ in factors]), shape, np.array([rows for _, rows in factors])
            )
            for (shape, _), factors in by_shape.items()
        ]
