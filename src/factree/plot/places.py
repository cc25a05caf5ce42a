"""Which variables have a place on a map, and where that is."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Family, Problem, Selection
from factree.core.table import HAS_VALUE
from factree.errors import VariableTypeError
from factree.factors.projection import POINT_SLOT, projections, rig_projection
from factree.geometry.cameras import bal_pose
from factree.geometry.spaces import Vec
from factree.runtime.arrays import Floats

Role = Literal["pose", "camera", "point"]

_FLAT = 0.25  # a path this much thinner along y than along x and z has y for its vertical


def _is_pose(family: Family) -> bool:
    return hasattr(family.space.manifold, "translation")


def _is_vector(family: Family) -> bool:
    return family.space in (Vec(2), Vec(3))


def poses_of(family: Family, rows: Floats) -> Any:
    """A family of cameras that is no manifold is BAL's."""
    return family.space.from_rows(rows) if family.space.manifold else bal_pose(rows)


def positions_of(family: Family, rows: Floats) -> Floats:
    """Shape (..., 2) or (..., 3)."""
    with np.errstate(all="ignore"):  # rows that have no value hold zeros
        return rows if _is_vector(family) else np.asarray(poses_of(family, rows).translation)


def _scopes(problem: Problem, family: Family) -> list[list[Family]]:
    """The families of each kind of factor on this one. A marginal prior joins anything to anything,
    so it counts only if there is nothing else to go by."""
    own = [batch for batch in problem.batches if family in batch.families]
    traced = [batch for batch in own if batch.form.residual.has_function]
    return [[member for member, _ in batch.variables] for batch in traced or own]


def _roles(problem: Problem) -> dict[Family, Role]:
    """Vectors are points if something sees them from one pose. Velocities and biases are in
    factors that span two poses. Where there are no poses, a chain of vectors is the path."""
    families = [family for family in problem.families.values() if family.count]
    roles: dict[Family, Role] = {family: "pose" for family in families if _is_pose(family)}
    observations = projections(problem)
    for batch in observations:
        if batch.form.residual.kind is rig_projection and batch.families[1] in roles:
            roles.pop(batch.families[1])
    for batch in observations:
        if cameras := batch.families[0]:
            roles[cameras] = "camera"
        if points := batch.families[POINT_SLOT]:
            roles[points] = "point"
    poses = {family for family, role in roles.items() if role != "point"}
    for family in filter(_is_vector, families):
        own = _scopes(problem, family)
        if not poses:
            roles[family] = "pose" if any(scope.count(family) > 1 for scope in own) else "point"
        elif not own or max(sum(member in poses for member in scope) for scope in own) == 1:
            roles[family] = "point"
    return roles


@dataclass(frozen=True, eq=False)
class Places:
    roles: dict[Family, Role]
    xyz: Floats
    """A row for each of the problem's variables; NaN for those that are not on the map."""
    dimensions: int

    @classmethod
    def of(cls, problem: Problem, variables: Selection | None = None) -> "Places":
        roles = _roles(problem)
        is_drawn = problem.flags & HAS_VALUE != 0
        if variables is not None:
            is_drawn &= np.bincount(problem.select(variables), minlength=len(is_drawn)) > 0
            chosen = [f for f in problem.families.values() if is_drawn[f.variables].any()]
            for family in chosen:
                if not (family in roles or _is_pose(family) or _is_vector(family)):
                    raise VariableTypeError(f"{family.table.family} has no place on a map.")
            roles = {f: roles.get(f, "pose" if _is_pose(f) else "point") for f in chosen}
        xyz = np.full((len(is_drawn), 3), np.nan)
        dimensions = 2
        for family in roles:
            own = positions_of(family, family.rows_in(problem.values))
            xyz[family.variables] = np.pad(own, [(0, 0), (0, 3 - own.shape[1])])
            dimensions = max(dimensions, own.shape[1])
        xyz[~(is_drawn & np.isfinite(xyz).all(axis=1))] = np.nan
        return cls(roles, xyz, dimensions)

    def required(self) -> "Places":
        if not self.is_placed.any():
            raise VariableTypeError("There is nothing to map: no pose, Vec2 or Vec3 has a value.")
        return self

    @property
    def is_placed(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.xyz[:, 0])

    def mask(self, *roles: Role) -> NDArray[np.bool_]:
        chosen = np.zeros(len(self.xyz), np.bool_)
        for family, role in self.roles.items():
            chosen[family.variables] = role in roles
        return chosen & self.is_placed

    def bounds(self) -> Floats:
        """The lowest and highest corner. Stray points, as bundles have, are left outside."""
        corners = [self.xyz[self.mask("pose", "camera")]]
        points = self.xyz[self.mask("point")]
        if len(points) > 50 and "camera" in self.roles.values():
            low, high = np.quantile(points, [0.1, 0.9], axis=0)
            reach = 0.5 * (high - low).max()
            points = points[((points >= low - reach) & (points <= high + reach)).all(axis=1)]
        inside = np.concatenate([*corners, points])
        return np.array([inside.min(axis=0), inside.max(axis=0)])

    def _vertical(self, values: Floats) -> tuple[int, int]:
        """The world's vertical axis and its sign: z, unless cameras or a flat path disagree."""
        is_placed = self.is_placed
        for family, role in self.roles.items():
            if role == "camera" and is_placed[family.variables].any():
                poses = poses_of(family, family.rows_in(values)[is_placed[family.variables]])
                tops = (poses.rotation @ np.array([0.0, -1.0, 0.0])).mean(axis=0)
                axis = int(abs(tops).argmax())
                return axis, 1 if tops[axis] > 0 else -1
        extents = np.ptp(self.bounds(), axis=0)
        if extents[1] < _FLAT * min(extents[0], extents[2]):
            return 1, -1  # as in a camera's frame
        return 2, 1

    def axes(self, values: Floats) -> tuple[list[int], int]:
        """The axes that point right, ahead and up, unmirrored from above, and the last's sign."""
        up, sign = self._vertical(values)
        return [*[(up + 1) % 3, (up + 2) % 3][::sign], up], sign
