"""Adds to a saved smoother its rejected factors, and what it has learnt of its sensors."""

import dataclasses
from typing import Any, TypeVar

import numpy as np

from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.core.rebuild import factors_from
from factree.errors import FormatError
from factree.incremental.persistence import Arrays, thaw
from factree.incremental.rejection.schedule import Schedule
from factree.incremental.rejection.sensor import Sensor
from factree.incremental.rejection.updates import Rejection

T = TypeVar("T", Sensor, Schedule)


def add_rejection(
    rejection: Rejection, graph: Graph, arrays: Arrays, numbers: dict[str, Any]
) -> None:
    """Rejected factors are named by the number of their kind in the graph, and their row."""
    ledger = rejection.ledger
    serial_at = ledger.add_rejected(graph, ledger.rejected)
    groups = list(graph.groups.values())
    rows = [(serial, groups.index(group), row) for (group, row), serial in serial_at.items()]
    arrays["rejected"] = np.array(rows, np.int64).reshape(-1, 3)
    numbers["rejection"] = {
        "schedule": dataclasses.asdict(rejection.schedule),
        "sensors": {name: dataclasses.asdict(own) for name, own in ledger.kinds.sensors.items()},
        "waiting": list(ledger.waiting.items()),
        "newest": dict(ledger.newest),
        "misses": [(*name, count) for name, count in ledger.misses.items()],
        "sole_sightings": [(*name, serial) for name, serial in ledger.sole_sightings.items()],
    }


def _require(holds: Any) -> None:
    if not np.all(holds):
        raise FormatError("The saved smoother is damaged: its rejected factors do not fit it.")


def _restored(kind: type[T], saved: dict[str, Any]) -> T:
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        if field.name not in saved:  # which is newer than the file
            continue
        entry = saved[field.name]
        convert: Any = field.type
        values[field.name] = list(map(float, entry)) if convert == list[float] else convert(entry)
    return kind(**values)


def thaw_with_rejection(graph: Graph, arrays: Arrays, numbers: dict[str, Any]) -> Rejection:
    """It takes the rejected factors out of the graph."""
    saved = numbers["rejection"]
    serials, kinds, rows = arrays["rejected"].astype(np.int64).T
    rejected = dict.fromkeys(serials.tolist())
    pairs = zip(graph.factors, Problem.of(graph).batches, strict=True)
    for number, (handle, batch) in enumerate(pairs):
        if len(own := rows[kinds == number]):
            _require(0 <= own.min() <= own.max() < batch.count)
            singles = factors_from(batch.take(own)).singles()
            rejected.update(zip(serials[kinds == number].tolist(), singles, strict=True))
            graph.remove(handle[own])
    engine = thaw(graph, arrays, numbers)
    rejection = Rejection(engine, _restored(Schedule, saved["schedule"]))
    ledger = rejection.ledger
    ledger.rejected = {k: factor for k, factor in rejected.items() if factor is not None}
    _require(len(ledger.rejected) == len(serials))
    ledger.waiting = {int(serial): int(age) for serial, age in saved["waiting"]}
    ledger.newest = {name: int(label) for name, label in saved["newest"].items()}
    ledger.misses = {(name, int(label)): int(count) for name, label, count in saved["misses"]}
    ledger.sole_sightings = {
        (name, int(label)): int(serial) for name, label, serial in saved.get("sole_sightings", ())
    }
    for name, sensor in saved["sensors"].items():
        ledger.kinds.sensors[name] = _restored(Sensor, sensor)
    ledger.reconcile()
    return rejection
