"""The connected pieces of a graph that is spread over ranks."""

import numpy as np

from factree.backends.mpi.part import Part, ids_of
from factree.core.table import FIXED
from factree.linear.schur.processes import Processes
from factree.nonlinear.components import Pieces, connect
from factree.runtime.arrays import NONE


class SharedPieces(Pieces):
    """Each rank finds its own, and those that have a variable in common become one."""

    def __init__(self, part: Part, processes: Processes) -> None:
        super().__init__(part.problem)
        self.processes = processes
        self.is_owner = part.is_owner
        self._users = part.users
        counts = processes.gather(self.count)
        is_here = self.of_variables != NONE
        own = self.of_variables + np.int32(sum(counts[: part.ranks.rank]))
        runs = [[(0, np.arange(sum(counts), dtype=np.int32))]]
        for name in part.kinds:
            family = part.problem.families.get(name)
            variables = family.variables if family else slice(0)
            is_shared = (is_here & (part.users > 1))[variables]
            copies = processes.gather((ids_of(family)[is_shared], own[variables][is_shared]))
            ids, pieces = map(np.concatenate, zip(*copies, strict=True))
            _, firsts, namesakes = np.unique(ids, return_index=True, return_inverse=True)
            runs.append([(0, pieces), (0, pieces[firsts[namesakes]])])
        joined, self.count = connect(np.zeros(sum(counts), np.uint8), runs)
        self.of_variables[is_here] = joined[own[is_here]]

    def has_unused_variable(self) -> bool:
        is_unused = (self._users == 0) & (self.problem.flags & FIXED == 0)
        return self.processes.total(bool(is_unused.any())) > 0
