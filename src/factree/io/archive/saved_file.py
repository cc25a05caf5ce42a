"""factree's own file format: a NumPy .npz of plain arrays, one of which is JSON about the others.

Nothing in it is code. Factors, types and losses are stored by name.
"""

import io
import json
import struct
import tokenize
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.batch.solution import Solution
from factree.core.graph import Graph
from factree.core.problem import Batch, Problem
from factree.core.rebuild import add_factors, graph_from
from factree.errors import FactreeError, FormatError, LimitError, VariableTypeError
from factree.io.archive.catalog import Catalog
from factree.io.archive.checks import require
from factree.io.archive.graph import Arrays, describe_graph, restore_graph
from factree.io.streams import replacing
from factree.nonlinear.minimizer import Iteration
from factree.runtime import host
from factree.runtime.arrays import Floats

VERSION = 2

DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    ArithmeticError,
    AttributeError,
    ImportError,
    RuntimeError,
    SyntaxError,
    struct.error,
    tokenize.TokenError,
)
"""What reading a damaged file may raise."""


def _solution_parts(solution: Solution) -> tuple[Graph, Arrays, dict[str, Any]]:
    arrays = {
        "values": solution.values,
        "guess": solution.guess,
        "history": np.array(solution.history, np.float64).reshape(-1, 5),
    }
    names = "cost", "converged", "reason", "times", "start", "linear_solver"
    numbers = {name: getattr(solution, name) for name in names}
    if solution.rank_count > 1:
        numbers["part"] = solution.rank_count, solution.initial_cost
    graph = graph_from(solution.problem)
    if solution.robust:
        kept = {key: group.count for key, group in graph.groups.items()}
        add_factors(graph, solution.rejected_batches)
        numbers |= {"robust": solution.robust, "kept": [kept.get(key, 0) for key in graph.groups]}
    if solution.uncorroborated_batches:
        numbers["uncorroborated"] = [
            (run, batch.rows_in_group.searchsorted(some.rows_in_group).tolist())
            for some in solution.uncorroborated_batches
            for run, batch in enumerate(solution.problem.batches)
            if batch.group is some.group
        ]
    return graph, arrays, numbers


def _some_of(problem: Problem, run: int, rows: list[int]) -> Batch:
    is_listed = np.isin(np.arange(problem.batches[run].count), rows)
    require(0 < is_listed.sum() == len(rows), "its list of uncorroborated closures")
    return problem.batches[run].take(np.flatnonzero(is_listed))


def history_from(rows: Floats) -> list[Iteration]:
    require(np.array_equal(rows[:, 0], np.arange(len(rows)) + 1), "its history")
    return [
        Iteration(int(n), cost, promised, bool(taken), seconds)
        for n, cost, promised, taken, seconds in rows.tolist()
    ]


def _solution_from(graph: Graph, arrays: Arrays, numbers: dict[str, Any]) -> Solution:
    problem = Problem.of(graph)
    values, guess = (
        arrays[name].astype(np.float64).reshape(problem.values.shape)
        for name in ("values", "guess")
    )
    part = numbers.pop("part", None)
    numbers["cost"] = float(numbers["cost"])
    if "kept" in numbers:  # of each batch, the rejected factors come last
        cuts = [
            (batch.take(rows[:count]), batch.take(rows[count:]))
            for batch, count in zip(problem.batches, numbers.pop("kept"), strict=True)
            for rows in [np.arange(batch.count)]
        ]
        problem = replace(problem, batches=[kept for kept, _ in cuts if kept.count])
        numbers["rejected_batches"] = tuple(rejected for _, rejected in cuts if rejected.count)
    listed = numbers.pop("uncorroborated", ())
    numbers["uncorroborated_batches"] = tuple(_some_of(problem, *some) for some in listed)
    solution = Solution(
        history=history_from(arrays["history"]),
        problem=problem,
        threads=host.thread_count(),
        analysis=None,
        values=values,
        guess=guess,
        **numbers,
    )
    texts = solution.reason, solution.start, solution.linear_solver, solution.robust or ""
    require(all(isinstance(text, str) for text in texts), "its outcome")
    require(all(isinstance(seconds, float) for seconds in solution.times.values()), "its timing")
    require(np.isfinite(values).all(), "a value")
    return solution.as_part(int(part[0]), float(part[1])) if part else solution


def save(path: Path, item: object) -> None:
    if isinstance(item, Graph):
        kind = "graph"
        (graph, arrays, numbers) = (item, Arrays(), dict[str, Any]())
    elif isinstance(item, Solution):
        kind = "solution"
        (graph, arrays, numbers) = _solution_parts(item)
    else:
        from factree.incremental.persistence import freeze
        from factree.incremental.smoother import Smoother

        if not isinstance(item, Smoother):
            raise VariableTypeError(
                f"Only a graph, solution or smoother is saved, not {type(item).__name__}."
            )
        kind = "smoother"
        (graph, arrays, numbers) = freeze(item)
    header = {
        "format": "factree",
        "version": VERSION,
        "kind": kind,
        "graph": describe_graph(graph, arrays),
        kind + "_numbers": numbers,
    }
    text = json.dumps(header, default=np.generic.item).encode()
    with replacing(path, compress=False) as stream:
        np.savez(stream, allow_pickle=False, header=np.frombuffer(text, np.uint8), **arrays)


def arrays_in(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    """One at a time, with their names. They are stored as they are, so none exceeds the file."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.compress_type for member in members):
            raise LimitError(f"{path}: it is compressed, which a factree file never is.")
        size = path.stat().st_size
        require(sum(member.file_size for member in members) <= size, "its list of arrays")
        for member in members:
            require(0 <= member.header_offset < size, "its list of arrays")
            # Read whole, so that its checksum is checked before any of it is believed.
            stream = io.BytesIO(archive.read(member))
            np.lib.format.read_magic(stream)
            shape, is_fortran, kind = np.lib.format.read_array_header_1_0(stream)
            if kind.hasobject:
                raise ValueError("it holds a pickle")
            array = np.frombuffer(stream.getbuffer()[stream.tell() :], kind)
            array = array.reshape(shape, order="F" if is_fortran else "C")
            yield member.filename.removesuffix(".npy"), array


def load(path: Path, own: Iterable[Any]) -> Any:
    catalog = Catalog(own)
    host.require_memory(2 * path.stat().st_size, f"{path}: loading it")
    try:
        arrays = dict(arrays_in(path))
        header = json.loads(arrays["header"].tobytes())
        if header["version"] > VERSION:
            raise FormatError(
                f"It is of format version {header['version']}, from a later factree; "
                f"this one reads up to {VERSION}."
            )
        graph = restore_graph(header["graph"], arrays, catalog)
        kind = header["kind"]
        if kind == "graph":
            return graph
        if kind == "solution":
            return _solution_from(graph, arrays, header["solution_numbers"])
        from factree.incremental.persistence import thaw

        return thaw(graph, arrays, header["smoother_numbers"])
    except LimitError:
        raise
    except FactreeError as error:
        raise FormatError(f"{path}: {error}") from None
    except DAMAGE as error:
        raise FormatError(
            f"{path}: it is damaged, or was not written by ft.save ({error!s:.200})."
        ) from None
