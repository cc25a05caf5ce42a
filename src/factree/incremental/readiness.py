"""Whether a run knows enough to marginalise its first variables. A prior made too early would keep
the error of its linearisation for good."""

from collections.abc import Callable, Container

import numpy as np

from factree.geometry.spatial import SE3
from factree.incremental import snapshot, uncertainty, world_motion
from factree.incremental.kinds import LiveGroup
from factree.incremental.store import Store
from factree.runtime.arrays import NONE

_MOST_TILT = 0.1  # radians
_MOST_HEADING = 0.3
_MOST_JACOBIAN_CHANGE = 0.05  # over one standard deviation of a calibration
MOST_OVERDUE = 600  # variables, after which a run waits no longer


def lacks_attitude(store: Store, expired: list[int], created: Container[int]) -> bool:
    gauge = store.gauge
    if gauge is None or len(gauge.axes) != 1:  # it is not an inertial run
        return False
    families = list(store.families.values())
    for slot in reversed(expired):
        family = families[store.variables["family"][slot]]
        if family.space.manifold is SE3 and slot not in created:
            if not uncertainty.is_determined(store, [slot])[0]:
                return True
            turns = uncertainty.joint_in_frame(store, [(family, [slot])], "world")[3:, 3:]
            heading = gauge.axes[0] @ turns @ gauge.axes[0]
            return bool(turns.trace() - heading > _MOST_TILT**2 or heading > _MOST_HEADING**2)
    return False


def _is_bent_by(store: Store, group: LiveGroup, row: int, place: int) -> bool:
    """Whether a factor's Jacobian changes much within the uncertainty of one of its variables."""
    slots = group.members[row].tolist()
    space = group.families[place].space
    is_new = store.variables["clique"][slots[place]] == NONE
    if not is_new and uncertainty.is_determined(store, [slots[place]])[0]:
        variances, axes = np.linalg.eigh(uncertainty.joint(store, [slots[place]]))
        steps = (axes * np.sqrt(np.maximum(variances, 0))).T
    else:  # whatever its uncertainty is, it is large
        steps = np.eye(space.dim)
    values = []
    weights = []
    for family, slot in zip(group.families, slots, strict=True):
        estimate = snapshot.block_columns(store, [slot], family.estimate, family.space.size)
        values.append(estimate.repeat(1 + space.dim, axis=0))
        information = snapshot.block_columns(store, [slot], family.information, family.space.dim)[0]
        weights.append(np.divide(1, information, where=information > 0, out=0 * information))
    if space.manifold:
        values[place][1:] = space.from_rows(values[place][1:]).retract(steps).params
    else:
        values[place][1:] += steps
    jacobians = group.jacobians_at(row, values) * np.sqrt(np.concatenate(weights))
    changes = np.linalg.norm(jacobians[1:] - jacobians[0], axis=(1, 2))
    return not changes.max() <= _MOST_JACOBIAN_CHANGE * np.linalg.norm(jacobians[0])


def lacks_calibration(
    store: Store, factors: list[int], is_permanent: Callable[[int], bool]
) -> bool:
    """By the oldest factor of each kind. A calibration is permanent, and no part of the map."""
    records = store.factors[factors]
    records = records[np.argsort(records["serial"])]
    roles = store.gauge.roles if store.gauge else {}
    for group in store.groups.values():
        for row in records["row"][records["group"] == group.number][:1].tolist():
            slots = group.members[row].tolist()
            if all(map(is_permanent, slots)):
                continue
            for place, family in enumerate(group.families):
                is_in_map = roles.get(family.family.name) == world_motion.POINT
                is_calibration = is_permanent(slots[place]) and not is_in_map
                if is_calibration and _is_bent_by(store, group, row, place):
                    return True
    return False
