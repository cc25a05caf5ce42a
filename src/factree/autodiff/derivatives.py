"""Forward-mode derivatives of traced expressions."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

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


def gradients(outputs: Sequence[Term], seeds: dict[int, Gradient]) -> list[Gradient]:
    """The gradient of each output, given that of some nodes by their index."""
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
        known[node.index] = {k: d for k, d in gradient.items() if isinstance(d, Expr) or d != 0}
    return [of(output) for output in outputs]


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
