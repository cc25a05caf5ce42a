"""The files that `factree solve` writes. What can be refused is refused before the solve."""

from pathlib import Path
from typing import Literal, NamedTuple

import factree
from factree.batch.solution import Solution
from factree.batch.viewing import has_free_gauge
from factree.choices import Format
from factree.cli.options import check_apart, check_output, check_place
from factree.io.formats import choose_format
from factree.model.graph import Graph


class Outputs(NamedTuple):
    solved: Path | None
    format: Format | None
    covariances: Path | None
    frame: Literal["body", "world"]
    plot: Path | None

    def check(self, source: Path) -> None:
        if self.solved:
            check_output(self.solved, self.format)
        if self.covariances:
            check_place(self.covariances)
            check_apart("--covariances", self.covariances, source, self.solved)
        if self.plot:
            from factree.plot.figures import picture_format

            check_place(self.plot)
            picture_format(self.plot)
            check_apart("--plot", self.plot, source, self.solved, self.covariances)

    def prepare(self, graph: Graph) -> None:
        if self.solved:
            choose_format(self.solved, graph, self.format)  # for its refusals
        if self.covariances and has_free_gauge(graph):
            held = " and the scale by ".join(map(str, factree.fix_gauge(graph)))
            graph.notes.append(f"So that covariances exist, the frame is held by {held}.")

    def write(self, graph: Graph, solution: Solution) -> None:
        """Only the picture, unless the solve converged. The graph may lose what was rejected."""
        if solution.converged:
            self._write_results(graph, solution)
        if self.plot:
            from factree.plot.figures import write_overview

            write_overview(self.plot, solution)

    def _write_results(self, graph: Graph, solution: Solution) -> None:
        families = map(graph.keys, graph.variables if self.covariances else ())
        # They may not exist, so they are found before anything is written.
        blocks = [(keys, solution.covariance(keys, frame=self.frame)) for keys in families]
        if self.solved:
            for handle in solution.rejected:
                graph.remove(handle)
            factree.write(self.solved, graph, solution, format=self.format)
        if self.covariances:
            from factree.io.covariances import write_covariances

            write_covariances(self.covariances, blocks)
