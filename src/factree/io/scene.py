"""A graph of projections as images, cameras and points: what the formats have in common."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Batch, Family, Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Ids
from factree.errors import FormatError
from factree.factors.projection import bal_projection, projection, projections, rig_projection
from factree.geometry.cameras import MODELS, Camera, RadialCamera, bal_motion, bal_pose
from factree.geometry.spatial import SE3
from factree.io.bundle import Bundle
from factree.runtime.arrays import Floats

IDS_LOST = "The ids are not carried: cameras and points are numbered from 0."

_PLAIN_MODELS = "SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV"


class Scene(NamedTuple):
    """Ids are the graph's where those are distinct."""

    image_ids: Ids
    poses: SE3
    camera_rows: NDArray[Any]  # by image
    camera_ids: Ids
    cameras: list[Camera]
    point_ids: Ids
    points: Floats
    image_rows: NDArray[Any]  # by observation
    point_rows: NDArray[Any]
    pixels: Floats
    fixed_images: NDArray[np.bool_]
    fixed_points: NDArray[np.bool_]


def checked_projections(problem: Problem, name: str) -> tuple[list[Batch], Family]:
    """The batches, all of them projections, and the family of their points."""
    batches = problem.batches
    if not batches:
        raise FormatError(f"{name} holds observations of points, and this graph has none.")
    for batch in batches:
        if batch.form.residual.kind not in (projection, rig_projection, bal_projection):
            raise FormatError(f"{name} has no place for the {batch.describe(0)}.")
        if None in batch.families[:-1] or batch.families[-1] is not None:
            raise FormatError(
                f"To write the {batch.describe(0)}, all but its pixel must be variables."
            )
        if (batch.families[0], batch.families[-2]) != (
            batches[0].families[0],
            batches[0].families[-2],
        ):
            raise FormatError(f"{name} holds one family of poses and one of points.")
    if (unset := problem.flags & HAS_VALUE == 0).any():
        raise FormatError(f"{problem.name_variables(unset)} has no value to write.")
    return batches, batches[0].variables[-1][0]


def pixels_of(batches: list[Batch]) -> Floats:
    columns = (np.broadcast_to(b.columns.arguments[-1], (b.count, 2)) for b in batches)
    return np.concatenate(list(columns))


def fixes_lost(problem: Problem) -> list[str]:
    return ["Which values are fixed is not carried."] if problem.pinned().any() else []


def weights_lost(problem: Problem) -> list[str]:
    """What BAL, Bundler and COLMAP cannot hold of the noise and the losses."""
    batches = projections(problem)
    findings = {
        "The noise models": any((b.information() != np.eye(2)).any() for b in batches),
        "The robust losses": any(batch.form.loss for batch in batches),
    }
    return [f"{what} are not carried." for what, is_lost in findings.items() if is_lost]


def _is_bal(problem: Problem) -> bool:
    return problem.batches[0].form.residual.kind is bal_projection


def _own_bundle(problem: Problem, name: str) -> tuple[Bundle, Ids, Ids]:
    """Of a graph in BAL's model, with the ids of its cameras and points, which ascend."""
    batches, _ = checked_projections(problem, name)
    values = []
    rows = []
    ids = []
    for slot, (family, _) in enumerate(batches[0].variables):
        order = np.argsort(family.table.ids[: family.count], kind="stable")
        values.append(family.rows_in(problem.values)[order])
        rows.append(np.argsort(order)[np.concatenate([b.variables[slot][1] for b in batches])])
        ids.append(family.table.ids[order])
    return Bundle(values[0], values[1], rows[0], rows[1], pixels_of(batches)), ids[0], ids[1]


def _scene_of_bal(problem: Problem, name: str) -> Scene:
    """The principal points are put where every pixel is positive."""
    bundle, camera_ids, point_ids = _own_bundle(problem, name)
    centres = np.ones((len(camera_ids), 2))
    np.maximum.at(centres, bundle.camera_rows, np.floor(abs(bundle.pixels)) + 1)
    lenses = np.column_stack([bundle.cameras[:, 6], centres, bundle.cameras[:, 7:]])
    fixed = (
        np.isin(ids, family.table.ids[: family.count][problem.flags[family.variables] & FIXED != 0])
        for ids, (family, _) in zip(
            (camera_ids, point_ids), problem.batches[0].variables, strict=True
        )
    )
    return Scene(
        camera_ids,
        bal_pose(bundle.cameras),
        np.arange(len(camera_ids)),
        camera_ids,
        list(RadialCamera(lenses)),
        point_ids,
        bundle.points,
        bundle.camera_rows,
        bundle.point_rows,
        bundle.pixels * [1, -1] + centres[bundle.camera_rows],
        *fixed,
    )


def _distinct(ids: list[Any]) -> Ids:
    return np.array(ids if len(set(ids)) == len(ids) else range(len(ids)), np.uint64)


def scene_of(problem: Problem, name: str, notes: list[str]) -> Scene:
    """`name` is the format that it is for. What the scene leaves out is added to `notes`."""
    batches, points = checked_projections(problem, name)
    if _is_bal(problem):
        return _scene_of_bal(problem, name)
    variables = [
        (family, row)
        for family in problem.families.values()
        for row in range(family.count if family is not points else 0)
    ]
    by_number = {family.variables.start + row: (family, row) for family, row in variables}

    def value(number: int) -> Any:
        family, row = by_number[number]
        return family.space.from_rows(family.rows_in(problem.values)[row])

    def label(number: int) -> Any:
        family, row = by_number[number]
        return family.table.ids[row]

    # An image is a pose, an offset or else the pose again, and a camera.
    triples = [np.column_stack([m[0], m[len(m) - 3], m[-2]]) for m in map(Batch.members, batches)]
    images, image_rows = np.unique(np.concatenate(triples), axis=0, return_inverse=True)
    cameras, camera_rows = np.unique(images[:, 2], return_inverse=True)
    poses = [value(a) if a == b else value(a) @ value(b) for a, b, _ in images.tolist()]
    for camera in map(value, cameras.tolist()):
        if MODELS.get(camera.model) is not type(camera):
            raise FormatError(f"{name} has no camera model for {type(camera).__name__}.")
    if (images[:, 0] != images[:, 1]).any():
        notes.append("The rigs are not carried: each image has a pose of its own.")
    if unused := len(variables) - len(np.unique(images)):
        notes.append(f"{unused:,} variables with no observations are not carried.")
    return Scene(
        _distinct([label(number) for number in images[:, 0].tolist()]),
        SE3.stack(poses),
        camera_rows,
        _distinct([label(number) for number in cameras.tolist()]),
        [value(number) for number in cameras.tolist()],
        points.table.ids[: points.count],
        points.rows_in(problem.values),
        image_rows.ravel(),
        np.concatenate([batch.variables[-1][1] for batch in batches]),
        pixels_of(batches),
        problem.flags[images[:, 0]] & FIXED != 0,
        problem.flags[points.variables] & FIXED != 0,
    )


def lenses_of(scene: Scene, names: tuple[str, ...], format_name: str) -> Floats:
    """Each camera's parameters of the given names, if it is one that has no others."""
    for label, camera in zip(scene.camera_ids.tolist(), scene.cameras, strict=True):
        own = {"f": "fx", "k": "k1"}
        extra = [n for n in camera.names if own.get(n, n) not in names and camera.parameter(n)]
        if extra or camera.model not in _PLAIN_MODELS:
            what = f"{', '.join(extra)} of" if camera.model in _PLAIN_MODELS else "model of"
            raise FormatError(
                f"{format_name} cannot hold the {what} {camera.model} camera {label}."
            )
    return np.array([[camera.parameter(name) for name in names] for camera in scene.cameras])


def bundle_of(problem: Problem, name: str, notes: list[str]) -> Bundle:
    """A graph in BAL's camera model. What that leaves out is added to `notes`."""
    checked_projections(problem, name)
    if _is_bal(problem):
        bundle, *ids = _own_bundle(problem, name)
    else:
        scene = scene_of(problem, name, notes)
        lenses = lenses_of(scene, ("fx", "fy", "cx", "cy", "k1", "k2"), name)
        if (uneven := lenses[:, 0] != lenses[:, 1]).any():
            label = scene.camera_ids[uneven.argmax()]
            raise FormatError(f"{name} has one focal length, and camera {label} has two.")
        lenses = lenses[scene.camera_rows]
        ids = [scene.image_ids, scene.point_ids]
        pixels = (scene.pixels - lenses[scene.image_rows, 2:4]) * [1, -1]
        cameras = np.hstack([bal_motion(scene.poses), lenses[:, [0, 4, 5]]])
        bundle = Bundle(cameras, scene.points, scene.image_rows, scene.point_rows, pixels)
        notes.append("The principal points are not carried: pixels are measured from them.")
        if len(scene.cameras) < len(cameras):
            notes.append("Shared intrinsics are not carried: each image has a copy of its own.")
    if any((own != np.arange(len(own))).any() for own in ids):
        notes.append(IDS_LOST)
    return bundle
