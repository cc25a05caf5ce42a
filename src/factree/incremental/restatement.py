"""Restates a marginal prior at new linearisation points.

A prior keeps its *source*: the update that marginalisation left, and the values at which it did.
Were the source simply shifted along with its variables, it would disagree with the factors about
which motions they cannot see, and the two together would seem to measure those (Huang, Mourikis
and Roumeliotis, 2010). So the variables' motion since then is split into the gauge motion that
fits it best, which is undone exactly, and a remainder. The restated prior responds to each
generator of the gauge just as the source did, as in an invariant Kalman filter.
"""

from typing import Any, NamedTuple

from factree.incremental import layout
from factree.incremental.elimination import LEAST_CHOLESKY_PIVOT
from factree.incremental.layout import Tree, Work, front_at, separator, triangle_entry
from factree.incremental.priors import copy_of, origins_of, sums_steps
from factree.incremental.world_motion import CENTRE, FRAME_SIZE, POINT, STAYS
from factree.initialize.similarity import GENERATOR_COUNT as GENERATORS
from factree.linear import qr, small
from factree.linear.front import Pivoting
from factree.runtime.arrays import NONE, Floats
from factree.runtime.kernel import inline, subroutine
from factree.runtime.native import call_on_row
from factree.runtime.spans import tail, wide, window

_MOST_FITS = 20
_STRAY = 1e3  # times the others' squared motion
_SQUARE = GENERATORS * GENERATORS


class _Restatement(NamedTuple):
    """Scratch, for a prior on n unknowns. Matrices with a column for each generator are n by 7."""

    matrix: Floats  # the source: H, or R'
    remainder: Floats  # the variables less the gauge motion, as steps from their origins
    slopes: Floats  # of the remainder by each variable's step, block after block
    motions: Floats  # of the remainder by each generator
    origin_motions: Floats  # those at the origins
    metric: Floats  # in which the gauge motion is fitted, block after block
    fit: Floats  # takes a remainder to its gauge motion, in the coordinates of `basis`
    basis: Floats  # combinations of generators whose motions are orthonormal, as columns
    frame: Floats  # the inverse of the gauge motion, the centre, and the motion's logarithm
    spare: Floats


@inline
def _cut(rest: Floats, size: int) -> tuple[Floats, Floats]:
    return window(rest, 0, size), tail(rest, size)


@inline
def _carve(dense: Floats, count: int, block_total: int) -> _Restatement:
    matrix, rest = _cut(dense, (count + 1) ** 2)
    remainder, rest = _cut(rest, count)
    slopes, rest = _cut(rest, block_total)
    motions, rest = _cut(rest, count * GENERATORS)
    origin_motions, rest = _cut(rest, count * GENERATORS)
    metric, rest = _cut(rest, block_total)
    fit, rest = _cut(rest, count * GENERATORS)
    basis, rest = _cut(rest, _SQUARE)
    frame, rest = _cut(rest, FRAME_SIZE + GENERATORS)
    return _Restatement(
        matrix, remainder, slopes, motions, origin_motions, metric, fit, basis, frame, rest
    )


@subroutine
def _load_source(tree: Tree, prior: Any, matrix: Floats, spare: Floats) -> None:
    """As a full square, in the form that the prior now has."""
    size = wide(prior.row_count)
    source = tail(tree.reals, layout.source_at(prior))
    for row in range(size):
        for column in range(row + 1):
            entry = source[triangle_entry(prior.source_is_root_form, size, row, column)]
            matrix[column * size + row] = 0.0 if prior.source_is_root_form else entry
            matrix[row * size + column] = entry
    if prior.is_root_form and not prior.source_is_root_form:
        small.cholesky(matrix, size, LEAST_CHOLESKY_PIVOT)
    elif prior.source_is_root_form and not prior.is_root_form:
        for row in range(size - 1, -1, -1):
            small.assign(window(spare, 0, size), tail(matrix, row * size))
            for column in range(row, -1, -1):
                entry = small.inner(window(spare, 0, column + 1), tail(matrix, column * size))
                matrix[row * size + column] = matrix[column * size + row] = entry


@subroutine
def _evaluate_charts(tree: Tree, prior: Any, scratch: _Restatement, at_origins: int) -> None:
    """Fill in the remainder, slopes and motions, for the gauge motion in the frame."""
    origins = origins_of(tree, prior)
    row = block = 0
    for k in range(prior.separator_count):
        variable = tree.variables[separator(tree, prior)[k]]
        family = tree.families[variable.family]
        code = family.chart_code
        dim = wide(variable.dim)
        width = dim + GENERATORS + 1
        origin = tail(origins, 1)
        rows, rest = _cut(scratch.spare, dim * width)
        value = origin if at_origins else tail(tree.numbers, variable.block)
        if code:
            call_on_row(code, value, origin, scratch.frame, rows)
        else:
            small.fill(rows, 0.0)
            for line in range(dim):
                rows[line * width + line] = 1.0
                step = value[line] - origin[line] if family.is_vector else origin[line]
                rows[line * width + width - 1] = step
        if code and origins[0]:  # the source is in the world's axes, and the chart in the body's
            identity, rest = _cut(rest, FRAME_SIZE)
            _reset_frame(identity)
            call_on_row(code, origin, origin, identity, rest)
            for line in range(dim):
                layout.copy(rest, line * width, line * dim, dim)
            small.solve(rest, dim, rows, width)
        for line in range(dim):
            own = tail(rows, line * width)
            small.assign(window(scratch.slopes, block + line * dim, dim), own)
            small.assign(window(scratch.motions, row * GENERATORS, GENERATORS), tail(own, dim))
            scratch.remainder[row] = own[width - 1]
            row += 1
        block += dim * dim
        origins = tail(origins, 1 + variable.size)


@inline
def _reset_frame(frame: Floats) -> None:
    small.fill(frame, 0.0)
    frame[CENTRE - 2] = frame[CENTRE - 1] = 1.0  # the quaternion's real part, and the scale


@inline
def _centre_frame(tree: Tree, prior: Any, frame: Floats) -> int:
    """Turn about the best known place in the prior. About a far one, turns look like shifts.

    Returns that variable, or NONE.
    """
    central = NONE
    origins = origins_of(tree, prior)
    diagonal = tail(tree.reals, layout.diagonal_at(prior))
    most = -1.0
    for k in range(prior.separator_count):
        variable = tree.variables[separator(tree, prior)[k]]
        family = tree.families[variable.family]
        information = 0.0
        for component in range(family.translation_size):
            information += diagonal[component]
        if family.role == POINT and family.translation_size and information > most:
            most = information
            central = wide(separator(tree, prior)[k])
            small.assign(window(frame, CENTRE, family.translation_size), tail(origins, 1))
        origins = tail(origins, 1 + variable.size)
        diagonal = tail(diagonal, variable.dim)
    return central


@subroutine
def _fill_metric(tree: Tree, prior: Any, scratch: _Restatement) -> None:
    """The diagonal of H for poses. A point's own block, lest its depth steer the fit."""
    size = wide(prior.row_count)
    first = block = 0
    small.fill(scratch.metric, 0.0)
    for k in range(prior.separator_count):
        variable = tree.variables[separator(tree, prior)[k]]
        family = tree.families[variable.family]
        dim = wide(variable.dim)
        for i in range(dim if family.role != STAYS else 0):
            own = window(scratch.matrix, (first + i) * size, size)
            for j in range(0 if family.is_group else dim):
                other = window(scratch.matrix, (first + j) * size, size)
                entry = small.inner(own, other) if prior.is_root_form else own[first + j]
                scratch.metric[block + i * dim + j] = entry
            diagonal = tree.reals[layout.diagonal_at(prior) + first + i]
            scratch.metric[block + i * dim + i] += diagonal * (1.0 if family.is_group else 1e-8)
        first += dim
        block += dim * dim


@subroutine
def _times_blocks(
    tree: Tree, prior: Any, blocks: Floats, rows: Floats, columns: int, spare: Floats
) -> None:
    """Multiply rows, in place, by the transpose of a matrix with a block for each variable."""
    for k in range(prior.separator_count):
        dim = wide(tree.variables[separator(tree, prior)[k]].dim)
        own, rows = _cut(rows, dim * columns)
        small.multiply(spare, blocks, own, (dim, dim, columns), 1)
        small.assign(own, spare)
        blocks = tail(blocks, dim * dim)


@subroutine
def _discount_strays(tree: Tree, prior: Any, scratch: _Restatement) -> None:
    """Shrink the metric of each point that moved far more than the others, as a distant one can."""
    weighted, rest = _cut(scratch.spare, len(scratch.remainder))
    small.assign(weighted, scratch.remainder)
    _times_blocks(tree, prior, scratch.metric, weighted, 1, rest)
    count = reciprocals = 0.0  # for the harmonic mean of the squared motions, which ignores strays
    for is_shrinking in range(2):
        row = block = 0
        for k in range(prior.separator_count):
            variable = tree.variables[separator(tree, prior)[k]]
            family = tree.families[variable.family]
            dim = wide(variable.dim)
            if family.role == POINT and not family.is_group:
                square = 1 + small.inner(window(weighted, row, dim), tail(scratch.remainder, row))
                if is_shrinking:
                    share = min(_STRAY * count / reciprocals / square, 1.0)
                    for at in range(block, block + dim * dim):
                        scratch.metric[at] *= share * share
                else:
                    count += 1
                    reciprocals += 1 / square
            row += dim
            block += dim * dim


@subroutine
def _choose_basis(tree: Tree, prior: Any, scratch: _Restatement) -> float:
    """Fill in `basis` and `fit`. Returns the least squared motion of a radian or a doubling."""
    count = len(scratch.remainder)
    weighted, rest = _cut(scratch.spare, count * GENERATORS)
    gram, rest = _cut(rest, _SQUARE)
    small.assign(weighted, scratch.origin_motions)
    _times_blocks(tree, prior, scratch.metric, weighted, GENERATORS, rest)
    small.multiply(gram, scratch.origin_motions, weighted, (GENERATORS, count, GENERATORS), 1)
    vectors, rest = _cut(rest, _SQUARE)
    pull = window(rest, 0, GENERATORS)
    small.assign(vectors, tree.gauge)
    least = 1e300
    for k in range(GENERATORS):  # Gram-Schmidt, translations first
        vector = window(vectors, k * GENERATORS, GENERATORS)
        small.multiply(pull, vector, gram, (1, GENERATORS, GENERATORS), 0)
        whole = square = small.inner(vector, pull)
        for earlier in range(k):
            other = window(vectors, earlier * GENERATORS, GENERATORS)
            overlap = small.inner(other, pull)
            small.add_multiple(vector, -overlap, other)
            square -= overlap**2
        is_independent = square > 1e-10 * whole
        if is_independent and k >= 3:
            least = min(least, square)
        for at in range(GENERATORS):
            vector[at] = vector[at] / square**0.5 if is_independent else 0.0
            scratch.basis[at * GENERATORS + k] = vector[at]
    small.multiply(scratch.fit, weighted, scratch.basis, (count, GENERATORS, GENERATORS), 0)
    return least


@subroutine
def _fit_gauge_motion(tree: Tree, prior: Any, scratch: _Restatement, central: int) -> bool:
    """False if the variables changed shape too much for any such motion to mean something."""
    count = len(scratch.remainder)
    _evaluate_charts(tree, prior, scratch, 1)
    small.assign(scratch.origin_motions, scratch.motions)
    _fill_metric(tree, prior, scratch)
    if central != NONE:  # from farther off than the prior is wide, the fit would not converge
        variable = tree.variables[central]
        for k in range(tree.families[variable.family].translation_size):
            shift = tree.numbers[variable.block + k] - scratch.frame[CENTRE + k]
            scratch.frame[k] = -shift
            scratch.frame[FRAME_SIZE + k] = shift
    _evaluate_charts(tree, prior, scratch, 0)
    _discount_strays(tree, prior, scratch)
    extent = _choose_basis(tree, prior, scratch)
    coordinates, rest = _cut(scratch.spare, GENERATORS)
    motion, rest = _cut(rest, GENERATORS)
    moved, rest = _cut(rest, len(scratch.frame))
    for _ in range(_MOST_FITS):
        small.multiply(coordinates, scratch.remainder, scratch.fit, (1, count, GENERATORS), 0)
        if small.inner(coordinates, coordinates) < 1e-12 * extent:  # within a microradian
            break
        small.multiply(motion, scratch.basis, coordinates, (GENERATORS, GENERATORS, 1), 0)
        call_on_row(tree.state[0].gauge_code, scratch.frame, motion, motion, moved)
        small.assign(scratch.frame, moved)
        _evaluate_charts(tree, prior, scratch, 0)
    weighted, rest = _cut(scratch.spare, count)
    small.assign(weighted, scratch.remainder)
    _times_blocks(tree, prior, scratch.metric, weighted, 1, rest)
    return small.inner(weighted, scratch.remainder) < extent / 4


@subroutine
def _transform_rows(tree: Tree, prior: Any, scratch: _Restatement, has_gauge: int) -> None:
    """Multiply the matrix by [T u; 0 1]', for the source's step u + T step.

    With the slopes B, the fit W, and the motions N0 and N, T = (I + (N0 - N) (W N)^-1 W) B.
    """
    count = len(scratch.remainder)
    size = count + 1
    last_row = tail(scratch.matrix, count * size)
    small.add_product(last_row, scratch.remainder, scratch.matrix, (1, count, size), 0)
    if has_gauge:
        response, rest = _cut(scratch.spare, GENERATORS * size)
        overlap = window(rest, 0, _SQUARE)
        shape = GENERATORS, count, size
        small.multiply(response, scratch.origin_motions, scratch.matrix, shape, 1)
        small.multiply(overlap, scratch.motions, scratch.fit, (GENERATORS, count, GENERATORS), 1)
        for k in range(GENERATORS):
            row = window(overlap, k * GENERATORS, GENERATORS)
            if small.inner(row, row) == 0:  # it is not in the basis
                row[k] = 1.0
        small.solve(overlap, GENERATORS, response, size)
        small.add_product(scratch.matrix, scratch.fit, response, (count, GENERATORS, size), 0)
    _times_blocks(tree, prior, scratch.slopes, scratch.matrix, size, scratch.spare)


@inline
def _prepare_gauge_terms(scratch: _Restatement) -> None:
    """Add the gauge motion to the remainder. The motions become N and N0 - N, in the basis."""
    count = len(scratch.remainder)
    logarithm = tail(scratch.frame, FRAME_SIZE)
    shape = count, GENERATORS, GENERATORS
    small.add_product(
        scratch.remainder, scratch.origin_motions, logarithm, (count, GENERATORS, 1), 0
    )
    small.add_multiple(scratch.origin_motions, -1.0, scratch.motions)
    for motions in (scratch.motions, scratch.origin_motions):
        small.multiply(scratch.spare, motions, scratch.basis, shape, 0)
        small.assign(motions, scratch.spare)


@inline
def _store(tree: Tree, work: Work, prior: Any, matrix: Floats) -> None:
    size = wide(prior.row_count)
    if prior.is_root_form:
        accumulator = qr.empty_accumulator(work.front, front_at(prior), work.qr_state)
        for column in range(size):
            qr.add_dense_row(accumulator, tail(matrix, column), size)
        qr.finish(accumulator, Pivoting(matrix, matrix), tree.reals, front_at(prior))
        return
    update = window(tree.reals, prior.numbers, layout.update_size(prior))
    small.fill(update, 0.0)
    for row in range(size):
        for column in range(row + 1):
            update[triangle_entry(0, size, row, column)] = matrix[row * size + column]


@inline
def _follow_steps(tree: Tree, prior: Any) -> tuple[int, int, bool]:
    """Add the applied steps of moving variables that have no chart to their sums.

    Returns the largest dim, the sum of the dims' squares, and whether the gauge moves any of them.
    """
    origins = origins_of(tree, prior)
    widest = block_total = 0
    has_gauge = False
    for k in range(prior.separator_count):
        variable = tree.variables[separator(tree, prior)[k]]
        family = tree.families[variable.family]
        if sums_steps(family) and variable.moved == tree.state[0].now:
            applied = tail(tree.numbers, layout.applied_at(variable))
            small.add_multiple(window(origins, 1, variable.dim), 1.0, applied)
        widest = max(widest, variable.dim)
        block_total += variable.dim**2
        has_gauge |= family.role != STAYS
        origins = tail(origins, 1 + variable.size)
    return widest, block_total, has_gauge


@subroutine
def restated(tree: Tree, work: Work, old: Any) -> int:
    """A copy of a prior at the new linearisation points; NONE if there is no room."""
    index = copy_of(tree, work, old)
    if index == NONE:
        return NONE
    prior = tree.cliques[index]
    prior.source_is_root_form = old.source_is_root_form
    source_size = layout.update_size(prior) + prior.origin_size
    layout.copy(tree.reals, layout.source_at(old), layout.source_at(prior), source_size)
    widest, block_total, has_gauge = _follow_steps(tree, prior)
    size = wide(prior.row_count)
    needed = (size + 2 * widest + 6 * GENERATORS) * (size + 2 * GENERATORS) + 2 * block_total
    if not layout.has_dense_room(tree, work, needed):
        return NONE
    scratch = _carve(work.dense, size - 1, block_total)
    _load_source(tree, prior, scratch.matrix, scratch.spare)
    _reset_frame(scratch.frame)
    central = _centre_frame(tree, prior, scratch.frame)
    if not (has_gauge and _fit_gauge_motion(tree, prior, scratch, central)):
        _reset_frame(scratch.frame)
        _centre_frame(tree, prior, scratch.frame)
        _evaluate_charts(tree, prior, scratch, 0)
    if has_gauge:
        _prepare_gauge_terms(scratch)
    _transform_rows(tree, prior, scratch, wide(has_gauge))
    if not prior.is_root_form:
        small.transpose(scratch.matrix, size)
        _transform_rows(tree, prior, scratch, wide(has_gauge))
    _store(tree, work, prior, scratch.matrix)
    return index
