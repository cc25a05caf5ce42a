"""factree's own file format: a NumPy .npz of plain arrays, one of which is JSON about the others.

Nothing in it is code. Factors, types and losses are stored by name.
"""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from factree.batch.solution import Solution
from factree.batch.trust_region import Iteration
from factree.errors import FactreeError, FormatError, LimitError, VariableTypeError
from factree.io.archived_graph import Arrays, describe_graph, restore_graph
from factree.io.catalog import Catalog
from factree.io.streams import replacing
from factree.jit import host
from factree.model.graph import Graph
from factree.model.problem import Problem
from factree.model.rebuild import graph_from

VERSION = 1


def _solution_parts(solution: Solution) -> tuple[Graph, Arrays, dict[str, Any]]:
    arrays = {
        "values": solution.values,
        "guess": solution.guess,
        "history": np.array(solution.history, np.float64).reshape(-1, 5),
    }
    names = "cost", "converged", "reason", "times", "start", "linear_solver"
    return graph_from(solution.problem), arrays, {name: getattr(solution, name) for name in names}


def _solution_from(graph: Graph, arrays: Arrays, numbers: dict[str, Any]) -> Solution:
    problem = Problem.of(graph)
    values, guess = (
        arrays[name].astype(np.float64).reshape(problem.values.shape)
        for name in ("values", "guess")
    )
    history = [
        Iteration(int(n), cost, promised, bool(taken), seconds)
        for n, cost, promised, taken, seconds in arrays["history"].tolist()
    ]
    return Solution(
        history=history,
        problem=problem,
        threads=host.thread_count(),
        analysis=None,
        values=values,
        guess=guess,
        **numbers,
    )


def save(path: Path, item: object) -> None:
    if isinstance(item, Graph):
        kind, (graph, arrays, numbers) = "graph", (item, Arrays(), dict[str, Any]())
    elif isinstance(item, Solution):
        kind, (graph, arrays, numbers) = "solution", _solution_parts(item)
    else:
        from factree.incremental.persistence import freeze
        from factree.incremental.smoother import Smoother

        if not isinstance(item, Smoother):
            raise VariableTypeError(
                f"Only a graph, solution or smoother is saved, not {type(item).__name__}."
            )
        kind, (graph, arrays, numbers) = "smoother", freeze(item)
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


def _arrays_in(path: Path) -> Arrays:
    """Members are stored as they are, so none can be larger than the file."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > path.stat().st_size:
            raise LimitError(f"{path}: it is compressed, which a factree file never is.")
        arrays = {}
        for member in members:
            with archive.open(member) as stream:
                arrays[member.filename.removesuffix(".npy")] = np.lib.format.read_array(
                    stream, allow_pickle=False
                )
    return arrays


def load(path: Path, own: Iterable[Any]) -> Any:
    catalog = Catalog(own)
    try:
        arrays = _arrays_in(path)
        header = json.loads(arrays["header"].tobytes())
        if header["version"] > VERSION:
            raise FormatError(
                f"It is of format version {header['version']}, from a later factree; "
                f"this one reads up to {VERSION}."
            )
        graph, kind = restore_graph(header["graph"], arrays, catalog), header["kind"]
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
    except (
        zipfile.BadZipFile,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ImportError,
        MemoryError,
        RuntimeError,
    ) as error:
        raise FormatError(
            f"{path}: it is damaged, or was not written by ft.save ({error})."
        ) from None
