"""The files that `factree solve` writes. What can be refused is refused before the solve."""

import logging
from pathlib import Path
from typing import Literal, NamedTuple

import factree
from factree.batch.solution import Solution
from factree.choices import Format
from factree.cli.options import check_apart, check_output, check_place
from factree.core.graph import Graph
from factree.core.variables import Keys
from factree.initialize.camera_gauge import has_free_gauge
from factree.io.formats import choose_format
from factree.runtime.arrays import Floats


class Outputs(NamedTuple):
    solved: Path | None
    format: Format | None
    covariances: Path | None
    frame: Literal["body", "world"]
    plot: Path | None

    def check(self, sources: list[Path]) -> None:
        if self.solved:
            check_output(self.solved, self.format)
            if len(sources) > 1:  # it would hold the others' factors too
                check_apart("--output", self.solved, *sources)
        if self.covariances:
            check_place(self.covariances)
            check_apart("--covariances", self.covariances, *sources, self.solved)
        if self.plot:
            from factree.plot.figures import picture_format

            check_place(self.plot)
            picture_format(self.plot)
            check_apart("--plot", self.plot, *sources, self.solved, self.covariances)

    def prepare(self, graph: Graph) -> None:
        if self.solved:
            choose_format(self.solved, graph, self.format)  # for its refusals
        if self.covariances and has_free_gauge(graph):
            held = " and the scale by ".join(map(str, factree.fix_gauge(graph)))
            graph.notes.append(f"So that covariances exist, the frame is held by {held}.")

    def write(self, graph: Graph, solution: Solution) -> None:
        """Write the files, but only the picture if the solve did not converge."""
        if solution.converged:
            self._write_results(graph, solution)
        if self.plot:
            from factree.plot.figures import write_overview

            write_overview(self.plot, solution)

    def _covariances(self, graph: Graph, solution: Solution) -> list[tuple[Keys, Floats]]:
        """The covariances of the determined variables. If there are none, an error says why."""
        families = list(map(graph.keys, graph.variables))
        known = [keys[solution.is_determined(keys)] for keys in families]
        if all(graph.is_fixed(keys).all() for keys in known):
            known = families
        blocks = [(keys, solution.covariance(keys, frame=self.frame)) for keys in known]
        for keys in families:
            if len(left_out := keys[~solution.is_determined(keys)]):
                logging.getLogger("factree").warning(
                    "%s has no row for %s, which the factors leave undetermined. "
                    "factree inspect says why.",
                    self.covariances,
                    left_out,
                )
        return blocks

    def _write_results(self, graph: Graph, solution: Solution) -> None:
        # They may not exist, so they are found before anything is written.
        blocks = self._covariances(graph, solution) if self.covariances else []
        if self.solved:
            factree.write(self.solved, graph, solution, format=self.format)
        if self.covariances:
            from factree.io.covariances import write_covariances

            write_covariances(self.covariances, blocks)
