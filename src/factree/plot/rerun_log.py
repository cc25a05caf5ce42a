"""Logs a map to Rerun, whose viewer then shows how it changed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from factree.core.problem import Problem, Selection
from factree.errors import InvalidValueError, MissingPackageError, VariableTypeError
from factree.plot import style
from factree.plot.ellipses import Regions, chosen_regions, require_confidence
from factree.plot.layers import Layer, layers_of
from factree.plot.places import Places, poses_of
from factree.plot.subject import Drawable, Subject
from factree.runtime.arrays import Floats

_FRUSTUM = np.array([[-1, -1, 2], [1, -1, 2], [1, 1, 2], [-1, 1, 2], [0, 0, 0]]) * [0.6, 0.45, 0.5]
_FRUSTUM_STROKE = [4, 0, 1, 4, 2, 3, 0, 4, 3, 2, 1]  # all eight edges, in one line
_FRUSTUM_SIZE = 0.03  # of the map
_FAR = 1024  # sizes of the map from the origin, where single precision begins to blur it
_LINE_RADIUS = -0.75  # a negative radius is in points on the screen
_DOT_RADIUS = -2.0

_logged: dict[tuple[str, ...], tuple[int, list[list[str]]]] = {}
"""By recording and entity: the count of steps so far, and the entities of the last."""


def _sdk() -> Any:
    try:
        import rerun
    except ImportError:
        raise MissingPackageError(
            "This needs Rerun, which is factree's extra `rerun`: pip install rerun-sdk"
        ) from None
    return rerun


def _rgb(colour: str) -> list[int]:
    return list(bytes.fromhex(colour[1:]))


def _origin(bounds: Floats) -> Floats:
    """Zero, or for a map far from there a point near it that single precision holds exactly."""
    centre = bounds.mean(axis=0)
    is_far = abs(centre).max() > _FAR * np.ptp(bounds, axis=0).max()
    return np.asarray(centre.astype(np.float32) * is_far, np.float64)


def _layer(layer: Layer, xyz: Floats) -> Iterator[tuple[list[str], Any]]:
    sdk = _sdk()
    path: list[str] = [layer.kind, layer.family] if layer.family else [layer.kind]
    colour = _rgb(layer.colour)
    is_dot = layer.pairs[:, 0] == layer.pairs[:, 1]
    if len(lines := layer.pairs[~is_dot]):
        yield path, sdk.LineStrips3D(xyz[lines], colors=colour, radii=_LINE_RADIUS)
    if len(dots := layer.pairs[is_dot, 0]):
        yield path, sdk.Points3D(xyz[dots], colors=colour, radii=_DOT_RADIUS)


def _frusta(problem: Problem, places: Places, xyz: Floats) -> Iterator[tuple[list[str], Any]]:
    stroke = (
        _FRUSTUM[_FRUSTUM_STROKE] * _FRUSTUM_SIZE * (np.ptp(places.bounds(), axis=0).max() or 1)
    )
    for family, role in places.roles.items():
        if role == "camera" and (is_placed := places.is_placed[family.variables]).any():
            turns = poses_of(family, family.rows_in(problem.values)[is_placed]).rotation.to_matrix()
            lines = xyz[family.variables][is_placed, np.newaxis] + stroke @ turns.swapaxes(-1, -2)
            drawn = _sdk().LineStrips3D(lines, colors=_rgb(style.BLUE), radii=_LINE_RADIUS)
            yield ["frusta", family.table.family.name], drawn


def _ellipsoids(regions: Regions, origin: Floats) -> Any:
    """Those of a map in the plane are flat."""
    missing = 3 - regions.centres.shape[1]
    turns = np.tile(np.eye(3), (len(regions.centres), 1, 1))
    turns[:, : 3 - missing, : 3 - missing] = regions.directions
    turns[..., 0] *= np.linalg.det(turns)[:, np.newaxis]  # eigenvectors may be mirrored
    return _sdk().Ellipsoids3D(
        centers=np.pad(regions.centres, [(0, 0), (0, missing)]) - origin,
        half_sizes=np.pad(regions.radii, [(0, 0), (0, missing)]),
        quaternions=Rotation.from_matrix(turns).as_quat(),
        colors=_rgb(style.PURPLE),
    )


def rerun(
    item: Drawable,
    *,
    recording: Any = None,
    entity: str = "map",
    covariances: bool | Selection | None = False,
    confidence: float = 0.95,
) -> None:
    """Log the path, closures, points, cameras and rejected factors of a map to Rerun.

    `item` is a graph, solution or smoother. Each call replaces the last under `entity`, as one
    more step of the timeline "update", so call it after each update of a smoother. `recording` is a
    `rerun.RecordingStream`, by default that of `rerun.init`. `covariances` is True or some
    variables, for ellipsoids that hold them with the probability `confidence`.
    """
    sdk = _sdk()
    require_confidence(confidence)
    if not (recording is None or isinstance(recording, sdk.RecordingStream)):
        raise VariableTypeError(f"Expected a RecordingStream, not {type(recording).__name__}.")
    if not (isinstance(entity, str) and (root := list(filter(None, entity.split("/"))))):
        raise InvalidValueError(f'entity must be a path such as "world/map", not {entity!r}.')
    if (stream := recording or sdk.get_data_recording()) is None:
        raise InvalidValueError("There is no recording. Call rerun.init, or pass one.")
    subject = Subject.of(item).decided()
    places = Places.of(subject.problem).required()
    origin = _origin(places.bounds())
    xyz = places.xyz - origin
    drawn = [each for layer in layers_of(subject, places) for each in _layer(layer, xyz)]
    drawn += _frusta(subject.problem, places, xyz)
    axes = range(places.dimensions)
    regions = chosen_regions(subject.problem, item, places, covariances, confidence, list(axes))
    if regions and len(regions.centres):
        drawn.append((["ellipsoids"], _ellipsoids(regions, origin)))

    key = stream.get_recording_id(), *root
    step, outdated = _logged.get(key, (0, []))
    _logged[key] = step + 1, [path for path, _ in drawn]
    stream.set_time("update", sequence=step)
    for path in outdated:
        stream.log(root + path, sdk.Clear(), strict=True)
    stream.log(root, sdk.Transform3D(translation=origin), strict=True)
    for path, archetype in drawn:
        stream.log(root + path, archetype, strict=True)
