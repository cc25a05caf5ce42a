"""What a map shows, whoever draws it: dots at variables, and lines between them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.odometry import trajectory_ranks
from factree.core.problem import Batch
from factree.factors.projection import projections
from factree.plot.places import Places
from factree.plot.style import AMBER, BLUE, GREY, INK, PALE, PURPLE, RED, SAND, TEAL
from factree.plot.subject import Subject

_MOST_SIGHTINGS = 1000  # more of them would hide the map
_PATH_COLOURS = BLUE, PURPLE, INK


class Layer(NamedTuple):
    """`pairs` has a row of two variables for each line. For a dot they are the same."""

    kind: Literal[
        "path", "poses", "cameras", "points", "closures", "sightings", "rejected", "start", "cloud"
    ]
    label: str
    colour: str
    pairs: NDArray[Any]
    family: str = ""  # of a layer that shows one

    @property
    def opacity(self) -> float:
        """Crowds of lines are fainter, so that what lies under them shows."""
        if self.kind not in ("closures", "sightings", "rejected"):
            return 1.0
        crowd = 1000 if self.kind == "closures" else 60
        return float(np.clip((crowd / len(self.pairs)) ** 0.5, 0.1, 0.9))


def lines_of(batches: Sequence[Batch], is_drawn: NDArray[np.bool_]) -> NDArray[Any]:
    """From each factor's first variable on the map to its others, or to itself if it has none."""
    lines = [np.empty((0, 2), np.intp)]
    for batch in batches:
        ends = [own for own in batch.members() if is_drawn[own].any()]
        lines += [np.column_stack([ends[0], other]) for other in ends[1:] or ends]
    pairs = np.concatenate(lines)
    return np.asarray(pairs[is_drawn[pairs].all(axis=1)])


def _dots(mask: NDArray[np.bool_]) -> NDArray[Any]:
    return np.flatnonzero(mask)[:, np.newaxis].repeat(2, axis=1)


def _layers(subject: Subject, places: Places) -> Iterator[Layer]:
    problem = subject.problem
    is_placed = places.is_placed
    is_pose = places.mask("pose", "camera")
    observations = projections(problem)
    pairs = lines_of([batch for batch in problem.batches if batch not in observations], is_placed)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    ranks = trajectory_ranks(problem)
    joins_poses = is_pose[pairs].all(axis=1)
    is_step = joins_poses & (abs(np.diff(ranks[pairs])[:, 0]) == 1)

    if len(sightings := pairs[~joins_poses]) <= _MOST_SIGHTINGS:
        yield Layer("sightings", f"sightings ({len(sightings):,})", SAND, sightings)
    count = sum(batch.count for batch in subject.rejected)
    yield Layer("rejected", f"rejected ({count:,})", RED, lines_of(subject.rejected, is_placed))
    closures = pairs[joins_poses & ~is_step]
    yield Layer("closures", f"loop closures ({len(closures):,})", TEAL, closures)

    by_rank = np.empty(ranks.max(initial=0) + 1, np.intp)
    by_rank[ranks] = np.arange(len(ranks))
    steps = by_rank[np.unique(ranks[pairs[is_step]].min(axis=1))[:, np.newaxis] + [0, 1]]
    path_count = 0
    for family, role in sorted(places.roles.items(), key=lambda item: item[1] != "point"):
        own = np.zeros(len(is_placed), np.bool_)
        own[family.variables] = is_placed[family.variables]
        name = family.table.family.name
        label = f"{name} ({np.count_nonzero(own):,})"
        if role == "point":
            yield Layer("points", label, GREY if observations else AMBER, _dots(own), name)
            continue
        colour = _PATH_COLOURS[path_count % len(_PATH_COLOURS)]
        path = steps[own[steps[:, 0]]]
        path_count += 1
        own[path] = False
        kind: Any = "path" if len(path) else f"{role}s"
        yield Layer(kind, label, colour, np.concatenate([path, _dots(own)]), name)


def layers_of(subject: Subject, places: Places) -> list[Layer]:
    """The layers of a map, in the order in which to draw them."""
    return [layer for layer in _layers(subject, places) if len(layer.pairs)]


def start_layers(layers: Sequence[Layer]) -> list[Layer]:
    """The variables alone, as one pale layer to lie under a solution."""
    pairs = [own.pairs for own in layers if own.kind in ("path", "poses", "cameras", "points")]
    return [Layer("start", "start", PALE, np.concatenate(pairs))] if pairs else []
