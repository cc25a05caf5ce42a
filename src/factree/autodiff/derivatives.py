"""Derivatives of traced expressions, in forward or reverse mode."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from factree.autodiff.expr import (
    CONDITIONS,
    LOADS,
    Expr,
    Term,
    add,
    apply,
    build,
    cos,
    div,
    mul,
    neg,
    power,
    rewrite,
    sin,
    sub,
    walk,
    where,
)

Gradient: TypeAlias = dict[int, Term]  # by direction; zeros are left out


def _atan2_partials(_: Expr, y: Term, x: Term) -> tuple[Term, Term]:
    square = add(mul(x, x), mul(y, y))
    scale = where(apply("eq", square, 0.0), 0.0, div(1.0, square))
    return mul(x, scale), neg(mul(y, scale))


def _power_partials(result: Expr, base: Term, exponent: Term) -> tuple[Term, Term]:
    by_exponent = where(apply("eq", base, 0.0), 0.0, mul(result, apply("log", base)))
    return mul(exponent, power(base, sub(exponent, 1.0))), by_exponent


# Each takes the node and its operands, and gives the derivative by each operand.
_PARTIALS: dict[str, Callable[..., tuple[Term, ...]]] = {
    "add": lambda *_: (1.0, 1.0),
    "sub": lambda *_: (1.0, -1.0),
    "neg": lambda *_: (-1.0,),
    "mul": lambda _, a, b: (b, a),
    "div": lambda result, _, b: (div(1.0, b), neg(mul(result, div(1.0, b)))),
    "sqrt": lambda result, _: (div(0.5, result),),
    "abs": lambda _, a: (where(apply("lt", a, 0.0), -1.0, 1.0),),
    "rint": lambda *_: (0.0,),
    "floor": lambda *_: (0.0,),
    "entry": lambda _, *operands: (0.0,) * len(operands),
    **dict.fromkeys(LOADS, lambda *_: (0.0,)),
    "copysign": lambda *_: (0.0, 0.0),  # its first operand is always constant
    "sin": lambda _, a: (cos(a),),
    "cos": lambda _, a: (neg(sin(a)),),
    "atan2": _atan2_partials,
    "pow": _power_partials,
    "exp": lambda result, _: (result,),
    "expm1": lambda result, _: (add(result, 1.0),),
    "log": lambda _, a: (div(1.0, a),),
    "log1p": lambda _, a: (div(1.0, add(1.0, a)),),
    "sinh": lambda _, a: (apply("cosh", a),),
    "cosh": lambda _, a: (apply("sinh", a),),
    "tanh": lambda result, _: (sub(1.0, mul(result, result)),),
}


# Reverse mode pays for guards at branches, and keeps every value alive until its sweeps. So it is
# used only where it saves half the products, and enough of them to show in the time to compile.
_LEAST_PRODUCTS_SAVED = 3000


def gradients(outputs: Sequence[Term], seeds: dict[int, Gradient]) -> list[Gradient]:
    """The gradient of each output, given that of some nodes by their index."""
    # Bit masks of the directions that move each node, and of the outputs that it moves.
    directions = {index: sum(1 << k for k in gradient) for index, gradient in seeds.items()}
    active = []
    for node in walk(outputs, set(seeds)):
        mask = 0
        for operand in _operands_among(node, directions):
            mask |= directions[operand.index]
        if mask and node.op not in CONDITIONS:
            directions[node.index] = mask
            active.append(node)
    reached: defaultdict[int, int] = defaultdict(int)
    for row, output in enumerate(outputs):
        if isinstance(output, Expr):
            reached[output.index] |= 1 << row
    forward_products = 0
    reverse_products = 0
    for node in reversed(active):
        for operand in _operands_among(node, directions):
            reached[operand.index] |= reached[node.index]
            forward_products += directions[operand.index].bit_count()
            reverse_products += reached[node.index].bit_count()
    if forward_products - reverse_products < max(reverse_products, _LEAST_PRODUCTS_SAVED):
        return forward_gradients(outputs, seeds)
    return reverse_gradients(outputs, seeds)


def _operands_among(node: Expr, indices: Container[int]) -> list[Expr]:
    return [term for term in node.operands if isinstance(term, Expr) and term.index in indices]


def _without_zeros(gradient: Gradient) -> Gradient:
    return {k: d for k, d in gradient.items() if isinstance(d, Expr) or d != 0}


def forward_gradients(outputs: Sequence[Term], seeds: dict[int, Gradient]) -> list[Gradient]:
    """Its work grows with the number of directions."""
    known = dict(seeds)

    def of(term: Term) -> Gradient:
        return known.get(term.index, {}) if isinstance(term, Expr) else {}

    for node in walk(outputs, set(seeds)):
        operands = [of(operand) for operand in node.operands]
        if node.op in CONDITIONS or not any(operands):
            continue
        gradient: Gradient = {}
        if node.op == "where":  # chosen, not multiplied by 0 and 1, so that NaN stays on its side
            _, chosen, otherwise = operands
            for k in sorted(chosen | otherwise):
                gradient[k] = where(node.operands[0], chosen.get(k, 0.0), otherwise.get(k, 0.0))
        else:
            partials = _PARTIALS[node.op](node, *node.operands)
            for partial, operand in zip(partials, operands, strict=True):
                for k, slope in operand.items():
                    gradient[k] = add(gradient.get(k, 0.0), mul(partial, slope))
        known[node.index] = _without_zeros(gradient)
    return [of(output) for output in outputs]


class _Use(NamedTuple):
    """A share of a node's adjoint. It counts only where `is_taken`, and may be NaN elsewhere."""

    adjoint: Term
    is_taken: Term


def _both(a: Term, b: Term) -> Term:
    return apply("and", a, b) if isinstance(a, Expr) else b


def _total(uses: list[_Use]) -> _Use:
    """Shares from different branches are chosen, not multiplied by 0, so NaN stays on its side."""
    by_branch: dict[int, _Use] = {}
    for adjoint, is_taken in uses:
        branch = is_taken.index if isinstance(is_taken, Expr) else -1
        earlier = by_branch[branch].adjoint if branch in by_branch else 0.0
        by_branch[branch] = _Use(add(earlier, adjoint), is_taken)
    shares = list(by_branch.values())
    if len(shares) == 1:
        return shares[0]
    total = functools.reduce(add, [where(use.is_taken, use.adjoint, 0.0) for use in shares])
    if -1 in by_branch:
        return _Use(total, 1.0)
    tests = [use.is_taken for use in shares]
    return _Use(total, functools.reduce(functools.partial(apply, "or"), tests))


def reverse_gradients(outputs: Sequence[Term], seeds: dict[int, Gradient]) -> list[Gradient]:
    """Its work grows with the number of outputs."""
    moving = {index for index, gradient in seeds.items() if gradient}
    partials: dict[int, tuple[Term, ...]] = {}
    nodes = []
    for node in walk(outputs, set(seeds)):
        if node.op not in CONDITIONS and _operands_among(node, moving):
            moving.add(node.index)
            nodes.append(node)
            if node.op != "where":
                partials[node.index] = _PARTIALS[node.op](node, *node.operands)

    def sweep(output: Term) -> Gradient:
        uses: defaultdict[int, list[_Use]] = defaultdict(list)

        def use(term: Term, adjoint: Term, partial: Term, is_taken: Term) -> None:
            is_zero = not isinstance(partial, Expr) and partial == 0
            if isinstance(term, Expr) and term.index in moving and not is_zero:
                uses[term.index].append(_Use(mul(adjoint, partial), is_taken))

        use(output, 1.0, 1.0, 1.0)
        for node in reversed(nodes):
            if node.index not in uses:
                continue
            adjoint, is_taken = _total(uses.pop(node.index))
            if node.op == "where":
                test, chosen, otherwise = node.operands
                use(chosen, adjoint, 1.0, _both(is_taken, test))
                use(otherwise, adjoint, 1.0, _both(is_taken, apply("not", test)))
            else:
                for operand, partial in zip(node.operands, partials[node.index], strict=True):
                    use(operand, adjoint, partial, is_taken)
        gradient: Gradient = {}
        for index in sorted(uses):
            adjoint, is_taken = _total(uses[index])
            adjoint = where(is_taken, adjoint, 0.0)
            for k, slope in seeds[index].items():
                gradient[k] = add(gradient.get(k, 0.0), mul(adjoint, slope))
        return _without_zeros(gradient)

    return list(map(sweep, outputs))


def substitute(outputs: list[Term], replacements: Mapping[int, Term]) -> list[Term]:
    """`outputs` with the nodes of the given indices replaced, and simplified again."""

    def rule(node: Expr, operands: list[Term]) -> Term:
        if node.index in replacements:
            return replacements[node.index]
        return node if node.op == "input" else build(node.op, *operands)

    return rewrite(outputs, rule)


def gradients_at_zero(outputs: Sequence[Term], step: Sequence[Expr]) -> list[Gradient]:
    """The derivative of each output by the inputs `step`, where those are zero."""
    slopes = gradients(outputs, {node.index: {k: 1.0} for k, node in enumerate(step)})
    flat = [slope for gradient in slopes for slope in gradient.values()]
    at_zero = iter(substitute(flat, {node.index: 0.0 for node in step}))
    return [
        {k: d for k in gradient if isinstance(d := next(at_zero), Expr) or d != 0}
        for gradient in slopes
    ]
