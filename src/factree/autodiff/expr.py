"""Traced scalars. Equal expressions are one node, and constants stay Python floats."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np

from factree.autodiff.arrays import TracedScalar
from factree.errors import TraceError

Term: TypeAlias = "Expr | float"

# What each operation means on numbers; a condition is 1.0 or 0.0.
MEANINGS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "sqrt": np.sqrt, "abs": np.abs, "rint": np.rint, "floor": np.floor,
    "sin": np.sin, "cos": np.cos, "atan2": np.arctan2, "pow": np.power,
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "lt": np.less, "le": np.less_equal, "eq": np.equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "where": np.where,
    "fma": lambda a, b, c: a * b + c, "copysign": np.copysign,
}  # fmt: skip
# The number at an address, by NumPy's name for its type. Only compiled code reads memory.
LOADS = {f"load_{name}": np.dtype(name) for name in ("float64", "float32", "uint8", "uint16")}
MEANINGS |= dict.fromkeys(LOADS, lambda _: math.nan)
MEANINGS["entry"] = lambda index, *table: table[int(index)]  # of a table of constants
CONDITIONS = frozenset({"lt", "le", "eq", "and", "or", "not"})

MOST_NODES = 2_000_000


class Tape:
    """The nodes of one trace, each after its operands."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Expr] = {}

    def input(self, port: int, column: int) -> "Expr":
        return self.node("input", (float(port), float(column)))

    def inputs(self, port: int, width: int) -> list["Expr"]:
        return [self.input(port, column) for column in range(width)]

    def node(self, op: str, operands: tuple[Term, ...]) -> "Expr":
        key: list[Any] = [op]
        for operand in operands:
            if not isinstance(operand, Expr):
                key.append(repr(operand))
            elif operand.tape is self:
                key.append(operand.index)
            else:
                raise TraceError("A traced value was kept from another call of a traced function.")
        found = self._nodes.get(frozen := tuple(key))
        if found is None:
            if len(self._nodes) >= MOST_NODES:
                raise TraceError(
                    f"The function and its derivatives need over {MOST_NODES:,} operations. "
                    "Write one factor for one measurement, and pass arrays to make many."
                )
            found = self._nodes[frozen] = Expr(self, len(self._nodes), op, operands)
        return found

    def operand(self, term: Term) -> Term:
        """What stands for a term in arithmetic with this tape's nodes."""
        return term


class ParametricTape(Tape):
    """Its constants are inputs from one port, so that other constants give the same nodes."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self.port = port
        self.constants: list[float] = []

    def operand(self, term: Term) -> Term:
        if isinstance(term, Expr) or not math.isfinite(term):
            return term
        self.constants.append(term)
        return self.input(self.port, len(self.constants) - 1)

    def node(self, op: str, operands: tuple[Term, ...]) -> "Expr":
        is_literal = op in ("input", "entry")
        return super().node(op, operands if is_literal else tuple(map(self.operand, operands)))


def arithmetic(simplify: Callable[[Term, Term], Term]) -> Callable[[Any, Any], Term]:
    """An operation of a traced function. The tape sees its constants before they are simplified."""

    def operation(left: Any, right: Any) -> Term:
        left = number(left)
        right = number(right)
        if isinstance(left, Expr):
            return simplify(left, left.tape.operand(right))
        return simplify(right.tape.operand(left) if isinstance(right, Expr) else left, right)

    return operation


def are_conditions(*values: Any) -> bool:
    return all(
        own.op in CONDITIONS if isinstance(own, Expr) else isinstance(own, bool | np.bool_)
        for own in values
    )


def _binary(build: Callable[[Term, Term], Term], *, swap: bool = False) -> Callable[..., Any]:
    def method(self: "Expr", other: Any) -> Any:
        if not isinstance(other, Expr | numbers.Real | np.bool_):
            if isinstance(other, numbers.Complex):
                raise TraceError("Traced values are real. Carry the two parts of a number apart.")
            return NotImplemented
        operands = (other, self) if swap else (self, other)
        return build(*(operands if build in (plus, times) else map(number, operands)))

    return method


def number(value: Any) -> Term:
    """`value` as an operand of arithmetic."""
    if not isinstance(value, Expr):
        return float(value)
    return where(value, 1.0, 0.0) if value.op in CONDITIONS else value


def condition(value: Any) -> Term:
    if not isinstance(value, Expr):
        return float(bool(value))
    return value if value.op in CONDITIONS else apply("not", apply("eq", value, 0.0))


def apply(op: str, *operands: Term) -> Term:
    """The node for an operation, or its value when every operand is constant."""
    for operand in operands:
        if isinstance(operand, Expr):
            return operand.tape.node(op, operands)
    with np.errstate(all="ignore"):  # a branch that is not taken may divide by zero
        return float(MEANINGS[op](*operands))


def _is(term: Term, value: float) -> bool:
    return not isinstance(term, Expr) and term == value


def _magnitude(term: Term) -> tuple[Term, bool]:
    """Signs move outward, so that expressions which differ only in sign share their nodes."""
    if isinstance(term, Expr):
        return (term.operands[0], True) if term.op == "neg" else (term, False)
    return abs(term), term < 0


def _ordered(a: Term, b: Term) -> bool:
    return isinstance(a, Expr) and (not isinstance(b, Expr) or a.index <= b.index)


def neg(a: Term) -> Term:
    if not isinstance(a, Expr):
        return -a
    return a.operands[0] if a.op == "neg" else apply("neg", a)


def add(a: Term, b: Term) -> Term:
    if _is(a, 0) or _is(b, 0):
        return b if _is(a, 0) else a
    (a, a_negative), (b, b_negative) = map(_magnitude, (a, b) if _ordered(a, b) else (b, a))
    if a_negative == b_negative:
        total = apply("add", a, b)
    else:
        total = 0.0 if a is b else apply("sub", a, b)
    return neg(total) if a_negative else total


def sub(a: Term, b: Term) -> Term:
    return add(a, neg(b))


def mul(a: Term, b: Term) -> Term:
    if _is(a, 0) or _is(b, 0):
        return 0.0
    a, a_negative = _magnitude(a)
    b, b_negative = _magnitude(b)
    a, b = (a, b) if _ordered(a, b) else (b, a)
    product = a if _is(b, 1) else apply("mul", a, b)
    return neg(product) if a_negative != b_negative else product


def div(a: Term, b: Term) -> Term:
    if _is(b, 1) or (_is(a, 0) and isinstance(b, Expr)):
        return a
    if not isinstance(b, Expr) and abs(math.frexp(b)[0]) == 0.5:
        return mul(a, 1 / b)
    a, a_negative = _magnitude(a)
    b, b_negative = _magnitude(b)
    quotient = apply("div", a, b)
    return neg(quotient) if a_negative != b_negative else quotient


def power(base: Term, exponent: Term) -> Term:
    if isinstance(exponent, Expr) or abs(exponent) > 64 or not (2 * exponent).is_integer():
        return apply("pow", base, exponent)
    if exponent < 0:
        return div(1.0, power(base, -exponent))
    if exponent < 1:
        return apply("sqrt", base) if exponent else 1.0
    half = power(base, exponent // 2)
    rest = exponent % 2
    return mul(mul(half, half), mul(base if rest >= 1 else 1.0, power(base, rest % 1)))


def sin(a: Term) -> Term:
    a, negative = _magnitude(a)
    return neg(apply("sin", a)) if negative else apply("sin", a)


def cos(a: Term) -> Term:
    return apply("cos", _magnitude(a)[0])


def where(test: Term, chosen: Term, otherwise: Term) -> Term:
    if not isinstance(test, Expr):
        return chosen if test else otherwise
    if chosen is otherwise or (not isinstance(chosen, Expr) and _is(otherwise, chosen)):
        return chosen
    return apply("where", test, chosen, otherwise)


_SIMPLIFIERS: dict[str, Callable[..., Term]] = {
    "add": add, "sub": sub, "mul": mul, "div": div, "neg": neg, "pow": power,
    "sin": sin, "cos": cos, "where": where,
}  # fmt: skip


def build(op: str, *operands: Term) -> Term:
    """Like `apply`, but simplified."""
    return _SIMPLIFIERS[op](*operands) if op in _SIMPLIFIERS else apply(op, *operands)


def plus(left: Any, right: Any) -> Term:
    """Two conditions are refused: NumPy's sum depends on a dtype, which traced values lack."""
    if are_conditions(left, right):
        raise TraceError(
            "The sum of two conditions may mean either of them, as NumPy's booleans do, or their "
            "count. Write a | b for the first, and 1 * a + b or np.sum for the second."
        )
    return _sum(left, right)


def times(left: Any, right: Any) -> Term:
    if are_conditions(left, right):
        both = apply("and", condition(left), condition(right))
        return both if isinstance(both, Expr) else bool(both)
    return _product(left, right)


_sum = arithmetic(add)
_product = arithmetic(mul)


def _floor_divide(a: Term, b: Term) -> Term:
    return apply("floor", div(a, b))


def _remainder(a: Term, b: Term) -> Term:
    return sub(a, mul(b, _floor_divide(a, b)))


def _logical(op: str) -> Callable[..., Any]:
    return lambda self, other: apply(op, condition(self), condition(other))


class Expr(TracedScalar):
    """A number, or a condition, that is known only when the compiled code runs."""

    __slots__ = ("index", "op", "operands", "tape")

    def __init__(self, tape: Tape, index: int, op: str, operands: tuple[Term, ...]) -> None:
        self.tape = tape
        self.index = index
        self.op = op
        self.operands = operands

    @property
    def place(self) -> tuple[int, int]:
        """The port and column of an input."""
        port, column = map(int, self.operands)
        return port, column

    __add__ = __radd__ = _binary(plus)
    __sub__ = _binary(arithmetic(sub))
    __rsub__ = _binary(arithmetic(sub), swap=True)
    __mul__ = __rmul__ = _binary(times)
    __truediv__ = _binary(arithmetic(div))
    __rtruediv__ = _binary(arithmetic(div), swap=True)
    __pow__ = _binary(power)
    __rpow__ = _binary(power, swap=True)
    __floordiv__ = _binary(_floor_divide)
    __mod__ = _binary(_remainder)
    __rfloordiv__ = _binary(_floor_divide, swap=True)
    __rmod__ = _binary(_remainder, swap=True)
    __lt__ = _binary(lambda a, b: apply("lt", a, b))
    __le__ = _binary(lambda a, b: apply("le", a, b))
    __gt__ = _binary(lambda a, b: apply("lt", b, a))
    __ge__ = _binary(lambda a, b: apply("le", b, a))
    __eq__ = _binary(lambda a, b: apply("eq", a, b))
    __ne__ = _binary(lambda a, b: apply("not", apply("eq", a, b)))
    __and__ = __rand__ = _logical("and")
    __or__ = __ror__ = _logical("or")
    __hash__ = None  # type: ignore[assignment]

    def __invert__(self) -> Term:
        return apply("not", condition(self))

    def __neg__(self) -> Term:
        return neg(number(self))

    def __pos__(self) -> Term:
        return number(self)

    def __abs__(self) -> Term:
        return self if are_conditions(self) else apply("abs", number(self))

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "A traced value has no truth value yet, so `if`, `while`, `and`, `or`, `min` and `max` "
            "cannot use it. Write ft.where(condition, a, b), and combine conditions with & and |. "
            "If NumPy asked for it, build the array with np.stack([a, b])."
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "A traced value has no number yet, so `math` functions and float arrays cannot take "
            "it. Use NumPy's functions (np.sin), and build arrays with np.array([a, b]). "
            "For code that needs numbers, such as SciPy's, declare @ft.factor(traced=False)."
        )

    def __int__(self) -> NoReturn:
        raise TraceError(
            "A traced value cannot become an integer or an index. Round it with np.floor, "
            "and look values up with ft.Grid or np.interp."
        )

    __index__ = __trunc__ = __int__

    def __round__(self, digits: int = 0) -> Any:
        return np.round(cast(Any, self), digits)

    def __repr__(self) -> str:
        return f"<traced {self.op}>"


def walk(outputs: Iterable[Term], seen: set[int] | None = None) -> Iterator[Expr]:
    """The nodes that `outputs` need and that are not in `seen`, each after its operands."""
    seen = set() if seen is None else seen
    for output in outputs:
        stack = [(output, False)]
        while stack:
            node, expanded = stack.pop()
            if not isinstance(node, Expr):
                continue
            if expanded:
                yield node
            elif node.index not in seen:
                seen.add(node.index)
                stack.append((node, True))
                stack.extend((operand, False) for operand in reversed(node.operands))


def rewrite(outputs: list[Term], rule: Callable[[Expr, list[Term]], Term]) -> list[Term]:
    """`outputs` with each node replaced by `rule(node, its rewritten operands)`."""
    done: dict[int, Term] = {}

    def rewritten(term: Term) -> Term:
        return done[term.index] if isinstance(term, Expr) else term

    for node in walk(outputs):
        done[node.index] = rule(node, [rewritten(operand) for operand in node.operands])
    return [rewritten(output) for output in outputs]
