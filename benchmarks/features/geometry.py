"""Single values beside GTSAM's, and arrays beside SciPy's."""

import functools
from types import SimpleNamespace

import numpy as np
from scipy.spatial.transform import RigidTransform, Rotation

import factree as ft
from benchmarks.features.job import Job

SIZES = 100, 10_000, 100_000


def _ours(group, size):
    tangent, other = np.random.default_rng(0).normal(size=(2, size, group.dim))
    if size == 1:
        tangent = tangent[0]
        other = other[0]
    a, b = group.exp(tangent), group.exp(other)
    point = np.ascontiguousarray(other[..., : group.point_size])
    return SimpleNamespace(
        group=group, a=a, b=b, tangent=tangent, point=point, matrix=a.to_matrix()
    )


def _theirs(group, size):
    inputs = _ours(group, size)
    if size == 1:
        import gtsam

        inputs.group = gtsam.Pose2 if group is ft.SE2 else gtsam.Pose3
        if group is ft.SE2:
            inputs.a, inputs.b = gtsam.Pose2(*inputs.a.params), gtsam.Pose2(*inputs.b.params)
            return inputs
        make = inputs.group
    else:
        inputs.group = Rotation if group is ft.SO3 else RigidTransform
        make = inputs.group.from_matrix
    inputs.a, inputs.b = make(inputs.a.to_matrix()), make(inputs.b.to_matrix())
    return inputs


# Each operation in our words, in GTSAM's, and in SciPy's for rotations and for poses.
_OPERATIONS = {
    "compose": (lambda v: v.a @ v.b, lambda v: v.a.compose(v.b), *[lambda v: v.a * v.b] * 2),
    "invert": (*[lambda v: v.a.inverse()] * 2, *[lambda v: v.a.inv()] * 2),
    "move points": (
        lambda v: v.a @ v.point,
        lambda v: v.a.transformFrom(v.point),
        *[lambda v: v.a.apply(v.point)] * 2,
    ),
    "exp": (
        lambda v: v.group.exp(v.tangent),
        lambda v: v.group.Expmap(v.tangent),
        lambda v: v.group.from_rotvec(v.tangent),
        lambda v: v.group.from_exp_coords(v.tangent),
    ),
    "log": (
        lambda v: v.a.log(),
        lambda v: v.group.Logmap(v.a),
        lambda v: v.a.as_rotvec(),
        lambda v: v.a.as_exp_coords(),
    ),
    "from matrix": (
        lambda v: v.group.from_matrix(v.matrix),
        lambda v: v.group(v.matrix),
        *[lambda v: v.group.from_matrix(v.matrix)] * 2,
    ),
    "to matrix": (
        lambda v: v.a.to_matrix(),
        lambda v: v.a.matrix(),
        *[lambda v: v.a.as_matrix()] * 2,
    ),
}


def _jobs(group, sizes, peer, column, names=tuple(_OPERATIONS)):
    def side(inputs, operation):
        return lambda size: functools.partial(operation, inputs(group, size))

    label = f"one {group.__name__}" if sizes == (1,) else f"{group.__name__} arrays"
    return [
        Job(f"{label}: {name}", sizes, side(_ours, ways[0]), peer, side(_theirs, ways[column]))
        for name, ways in _OPERATIONS.items()
        if name in names
    ]


JOBS = [
    *_jobs(ft.SE2, (1,), "GTSAM", 1, ["compose", "exp"]),
    *_jobs(ft.SE3, (1,), "GTSAM", 1),
    *_jobs(ft.SO3, SIZES, "SciPy", 2),
    *_jobs(ft.SE3, SIZES, "SciPy", 3),
]
