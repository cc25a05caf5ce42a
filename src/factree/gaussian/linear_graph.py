"""A linear least-squares problem on a graph's variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.core.ordering import OrderingLike, resolve
from factree.core.problem import Problem, Selection
from factree.core.variables import Keys
from factree.errors import InvalidValueError, UnderconstrainedError
from factree.gaussian import blocks
from factree.gaussian.bayes_net import BayesNet
from factree.gaussian.blocks import Blocks
from factree.gaussian.elimination import Elimination
from factree.gaussian.index import Steps, VariableIndex
from factree.linear.analysis import block_graph
from factree.marginals.diagnosis import require_determined
from factree.runtime import host
from factree.runtime.arrays import NONE, Floats, Indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Factorization: TypeAlias = Literal["qr", "cholesky"]


@dataclass(frozen=True, eq=False, repr=False)
class LinearGraph:
    """The cost |A steps - b|^2 / 2 of steps from the point of linearisation. It never changes."""

    index: VariableIndex
    runs: list[Blocks]

    @classmethod
    def of(cls, problem: Problem) -> "LinearGraph":
        members = np.flatnonzero(problem.structure.numbers != NONE).astype(np.int32)
        return cls(VariableIndex(problem, members), blocks.linearize(problem, host.thread_count()))

    def __repr__(self) -> str:
        factors = sum(len(run.members) for run in self.runs)
        return f"<LinearGraph of {len(self.index):,} variables and {factors:,} factors>"

    def jacobian(self) -> "tuple[csr_array[np.float64], Floats]":
        """The whitened A and b, with rows in the order of `graph.factors`."""
        return blocks.stacked(self.runs, self.index)

    def information(self) -> "tuple[csr_array[np.float64], Floats]":
        """A' A and A' b."""
        matrix, target = self.jacobian()
        return (matrix.T @ matrix).tocsr(), np.asarray(matrix.T @ target)

    def adjacency(self) -> "csr_array[np.bool_]":
        """Which variables share a factor, with a row and a column for each of `index`."""
        from scipy.sparse import csr_array

        start, items = block_graph(
            blocks.incidence(self.runs, self.index), self.index.sizes
        ).neighbours
        return csr_array(
            (np.ones(len(items), np.bool_), items, start), shape=(len(self.index),) * 2
        )

    def _split(self, chosen: Indices) -> tuple[list[Blocks], list[Blocks], NDArray[np.bool_]]:
        """The factors that touch the chosen places, the others, and a mask of the other places."""
        is_kept = np.ones(len(self.index), np.bool_)
        is_kept[chosen] = False
        touches: list[Any] = [
            ~is_kept[self.index.places[run.members]].all(axis=1) for run in self.runs
        ]
        pairs = list(zip(self.runs, touches, strict=True))
        return (
            [r.take(t) for r, t in pairs if t.any()],
            [r.take(~t) for r, t in pairs if not t.all()],
            is_kept,
        )

    def _eliminate(
        self, variables: Selection | None, ordering: OrderingLike, linear_solver: Factorization
    ) -> tuple[Elimination, "LinearGraph"]:
        if linear_solver not in ("qr", "cholesky"):
            raise InvalidValueError(
                f"linear_solver must be 'qr' or 'cholesky', not {linear_solver!r}."
            )
        index = self.index
        problem = self.index.problem
        chosen = (
            np.arange(len(index), dtype=np.int32)
            if variables is None
            else index.places_of(variables)
        )
        touching, others, is_kept = self._split(chosen)
        takes_part = ~is_kept
        for run in touching:
            takes_part[index.places[run.members]] = True
        method, groups = resolve(ordering, problem, index.members[~is_kept])
        if groups is not None:
            groups, given = np.zeros(len(index), np.int32), groups
            groups[~is_kept] = given
            groups = groups[takes_part]
        involved = VariableIndex(problem, index.members[takes_part])
        elimination = Elimination(
            touching, involved, is_kept[takes_part], (method, groups), linear_solver
        )
        kept = VariableIndex(problem, index.members[is_kept])
        return elimination, LinearGraph(kept, others + elimination.left_over())

    def eliminate(
        self,
        variables: Selection | None = None,
        *,
        ordering: OrderingLike = "auto",
        linear_solver: Factorization = "qr",
    ) -> BayesNet:
        """Turn some variables, or all, into conditionals. The rest are in the net's `remaining`."""
        elimination, remaining = self._eliminate(variables, ordering, linear_solver)
        root, target = elimination.square_root()
        index = elimination.index
        if len(free := np.flatnonzero(root.diagonal() == 0)):
            require_determined(index.problem, index.problem.values, host.thread_count())
            variable = index.variable(index.starts.searchsorted(free[0], "right") - 1)
            raise UnderconstrainedError(
                f"Rounding lost the pivot of {variable}: the problem is badly scaled. "
                "Use linear_solver='qr', or check the units of the noise."
            )
        return BayesNet(index, elimination.count, root, target, remaining)

    def solve(
        self, *, ordering: OrderingLike = "auto", linear_solver: Factorization = "qr"
    ) -> Steps:
        """The steps of least cost."""
        steps = self.eliminate(ordering=ordering, linear_solver=linear_solver).solve()
        return Steps(
            self.index, steps.vector[steps.index.columns(steps.index.places[self.index.members])]
        )

    def marginalize(self, variables: Selection) -> "LinearGraph":
        """The graph of the other variables, with these integrated out."""
        return self._eliminate(variables, "auto", "qr")[1]

    def condition(self, steps: Mapping[Keys, ArrayLike]) -> "LinearGraph":
        """The graph of the other variables, given the steps of these."""
        vector = self.index.vector_of(steps)
        touching, runs, is_kept = self._split(self.index.places_of(list(steps)))
        for run in touching:
            columns = blocks.columns_of(run, self.index)
            kept_slots = is_kept[self.index.places[run.members]]
            run.matrices[..., -1] += (run.matrices[..., :-1] * vector[columns][:, np.newaxis]).sum(
                axis=2
            )
            for slots in np.unique(kept_slots, axis=0):
                part = run.take((kept_slots == slots).all(axis=1))
                sizes = np.array(run.sizes)
                matrices = part.matrices[..., np.append(slots.repeat(sizes), True)]
                runs.append(Blocks(part.members[:, slots], tuple(sizes[slots].tolist()), matrices))
        return LinearGraph(VariableIndex(self.index.problem, self.index.members[is_kept]), runs)
