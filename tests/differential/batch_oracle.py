"""A least-squares solver that shares nothing with factree: SciPy's rotations, finite differences.

A planar pose is x, y and an angle; a spatial one is a translation and a quaternion x, y, z, w.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

LOSS_SCALE = 2.5
RHO = {
    None: lambda s, k: s,
    "Huber": lambda s, k: np.where(s > k * k, 2 * k * np.sqrt(s) - k * k, s),
    "Cauchy": lambda s, k: k * k * np.log1p(s / (k * k)),
}
RHO_SLOPE = {
    None: lambda s, k: np.ones_like(s),
    "Huber": lambda s, k: k / np.sqrt(np.maximum(s, k * k)),
    "Cauchy": lambda s, k: 1 / (1 + s / (k * k)),
}


def turns(poses):
    return Rotation.from_quat(poses[:, 3:])


def stepped(rows, steps):
    if rows.shape[1] != 7:
        return rows + steps
    turned = Rotation.from_rotvec(steps[:, 3:]) * turns(rows)
    return np.hstack([rows[:, :3] + steps[:, :3], turned.as_quat()])


def relative(a, b):
    """The poses b as seen from the poses a."""
    if a.shape[1] == 7:
        back = turns(a).inv()
        return np.hstack([back.apply(b[:, :3] - a[:, :3]), (back * turns(b)).as_quat()])
    seen = ((b[:, :2] - a[:, :2]) @ [1, 1j]) * np.exp(-1j * a[:, 2])
    return np.column_stack([seen.real, seen.imag, np.angle(np.exp(1j * (b[:, 2] - a[:, 2])))])


def logarithm(poses):
    if poses.shape[1] == 3:
        angle = poses[:, 2]
        along = (poses[:, :2] @ [1, 1j]) * np.exp(-0.5j * angle) / np.sinc(angle / 2 / np.pi)
        return np.column_stack([along.real, along.imag, angle])
    vector = turns(poses).as_rotvec()
    shift = poses[:, :3]
    angle = np.maximum(np.linalg.norm(vector, axis=1, keepdims=True), 1e-3)
    bend = (1 - angle / 2 / np.tan(angle / 2)) / angle**2
    across = np.cross(vector, shift)
    return np.hstack([shift - across / 2 + bend * np.cross(vector, across), vector])


class Term(NamedTuple):
    """Factors of one kind. `function` takes the rows of their variables."""

    function: Callable
    arguments: list  # of a family's name and an index for each factor
    sigmas: np.ndarray
    loss: str | None = None

    def whitened(self, values, slot=0, steps=None):
        rows = [values[name][index] for name, index in self.arguments]
        if steps is not None:
            rows[slot] = stepped(rows[slot], np.tile(steps, (len(rows[slot]), 1)))
        return self.function(*rows) / self.sigmas


def costs(terms, values):
    squares = ((term.whitened(values) ** 2).sum(axis=1) for term in terms)
    return np.concatenate(
        [RHO[t.loss](s, LOSS_SCALE) / 2 for t, s in zip(terms, squares, strict=True)]
    )


def _linearize(terms, values, unknowns):
    blocks = []
    errors = []
    size = sum(own.size for own in unknowns.values())
    for term in terms:
        residuals = term.whitened(values)
        weights = np.sqrt(RHO_SLOPE[term.loss]((residuals**2).sum(axis=1), LOSS_SCALE))[:, None]
        block = sparse.csr_array((residuals.size, size))
        for slot, (name, index) in enumerate(term.arguments):
            for axis, step in enumerate(1e-4 * np.eye(unknowns[name].shape[1])):
                change = term.whitened(values, slot, step) - term.whitened(values, slot, -step)
                columns = unknowns[name][index, axis].repeat(residuals.shape[1])
                entries = (weights * change / 2e-4).ravel(), (np.arange(len(columns)), columns)
                block += sparse.csr_array(entries, block.shape)
        blocks.append(block)
        errors.append((weights * residuals).ravel())
    return sparse.vstack(blocks), np.concatenate(errors)


def minimize(terms, values):
    """From values of ordinary size near the optimum. The augmented system squares nothing."""
    unknowns = {}
    size = 0
    for name, rows in values.items():
        dim = 6 if rows.shape[1] == 7 else rows.shape[1]
        unknowns[name] = size + np.arange(len(rows) * dim).reshape(-1, dim)
        size += len(rows) * dim
    current = costs(terms, values)
    damping = 1e-8
    for _ in range(200):
        jacobian, errors = _linearize(terms, values, unknowns)
        blocks = [
            [sparse.identity(len(errors)), jacobian],
            [jacobian.T, -damping * sparse.identity(size)],
        ]
        factor = splu(sparse.bmat(blocks, format="csc"))
        step = factor.solve(np.append(-errors, np.zeros(size)))[len(errors) :]
        trial = {name: stepped(rows, step[unknowns[name]]) for name, rows in values.items()}
        gain = (current - costs(terms, trial)).sum()
        if gain > 0:
            values = trial
            current = costs(terms, trial)
            damping = max(damping / 10, 1e-10)
        else:
            damping = 100 * damping
        if abs(gain) < 1e-5 * max(np.median(current), 1e-3):
            break
    return values
