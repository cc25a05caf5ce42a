"""Residuals at a few inputs, by which loading knows a factor for the one that was saved."""

import numpy as np

from factree.autodiff.derivatives import substitute
from factree.autodiff.launch import Launch, Port
from factree.core.problem import Batch, Problem
from factree.core.residual import Form, Residual
from factree.core.table import HAS_VALUE
from factree.geometry.manifold import LieGroup
from factree.io.archive.container import require
from factree.runtime.arrays import Floats

_SAMPLES = 4


def sample_inputs(problem: Problem, batch: Batch) -> Floats:
    """Some factors' arguments side by side, moved off the optimum, where many functions agree."""
    rows = np.linspace(0, batch.count - 1, _SAMPLES).astype(np.intp)
    parts = []
    for slot, (space, family, column) in enumerate(
        zip(batch.form.residual.spaces, batch.families, batch.columns.arguments, strict=True)
    ):
        numbers = column[rows % len(column)]
        if family is not None:
            group = space.manifold
            own = numbers[:, 0]
            neutral = (
                group.identity().params
                if group and issubclass(group, LieGroup)
                else np.ones(space.size)
            )
            has_value = problem.flags[family.variables][own, np.newaxis] & HAS_VALUE != 0
            values = np.where(has_value, family.rows_in(problem.values)[own], neutral)
            steps = 0.05 * np.sin(1 + slot + np.arange(_SAMPLES * space.dim).reshape(_SAMPLES, -1))
            numbers = np.array(
                [
                    space.step(value.tolist(), step.tolist(), shift=False)
                    for value, step in zip(values, steps, strict=True)
                ]
            )
        parts.append(numbers)
    return np.hstack(parts)


def _compiled_residuals(residual: Residual, inputs: Floats) -> Floats:
    ends = np.cumsum([space.size for space in residual.spaces])
    require(inputs.dtype == np.float64 and inputs.shape == (_SAMPLES, ends[-1]), "a sample")
    rows = np.arange(_SAMPLES, dtype=np.int32)
    arguments = [Port(part.copy(), rows) for part in np.hsplit(inputs, ends[:-1])]
    unread = [Port(np.ones((1, 1)))] * 3  # the noise, the loss's scale and the weight
    found = np.empty((_SAMPLES, residual.size))
    ports = [*residual.input_ports(arguments + unread, ()), Port(found)]
    Launch().add(Form(residual, True, None).kernel("residual"), ports, _SAMPLES).run()
    return found


def sample_residuals(residual: Residual, inputs: Floats) -> Floats:
    if residual.signature.has_grids:  # which only compiled code reads
        return _compiled_residuals(residual, inputs)
    indices = [node.index for port in residual.inputs for node in port]
    return np.array(
        [
            substitute(residual.terms, dict(zip(indices, row, strict=True)))
            for row in inputs.tolist()
        ],
        np.float64,
    )
