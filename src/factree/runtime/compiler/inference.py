"""From a function's bytecode to Numba's typed form, by only the passes that kernels need."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import TypingError, types

from factree.runtime import fingerprint, simd
from factree.runtime.callees import Intrinsic, Subroutine
from factree.runtime.compiler import numba_internals
from factree.runtime.compiler.numba_internals import TypedFunction, ir
from factree.runtime.compiler.numba_types import RANGE, TILE, VECTOR, Callee, Span, numba_type
from factree.runtime.signature import kind_of

# Numba compiles a function of its own for each of these and each signature, or writes long code.
_BUILTINS = range, len, min, max, bool
_RETURNS = {simd.VECTOR: VECTOR, simd.TILE: TILE, simd.NOTHING: types.none}


def _widened(kind: Any) -> Any:
    """Otherwise each width, and each literal, of an argument would be compiled apart."""
    return types.int64 if isinstance(kind, types.Integer) else types.unliteral(kind)


class Typing:
    """Numba's typing context with a memory, which also knows spans and callees.

    Numba tries dozens of templates for each operator, and does so again in every round.
    """

    def __init__(self, context: Any, return_type: Callable[[Subroutine, Any], Any]) -> None:
        self._context = context
        self._return_type = return_type
        self._answers: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def _remembered(self, ask: Callable[..., Any], *question: Any) -> Any:
        key = ask.__name__, *question
        if key not in self._answers:
            self._answers[key] = ask(*question)
        return self._answers[key]

    def resolve_value_type(self, value: Any) -> Any:
        if isinstance(value, Subroutine | Intrinsic) or any(value is own for own in _BUILTINS):
            return Callee(value)
        if fingerprint.constant_text(value) is None:
            raise TypingError(f"Kernels cannot use {value!r}: the cache would miss a change.")
        if isinstance(value, np.ndarray):
            return numba_type(kind_of(value))
        if inspect.isbuiltin(value):
            return self._remembered(self._context.resolve_value_type, value)
        return self._context.resolve_value_type(value)

    def resolve_getattr(self, owner: Any, name: str) -> Any:
        if isinstance(owner, types.Module):
            return self.resolve_value_type(getattr(owner.pymod, name))
        if isinstance(owner, types.Record) and name in owner.fields:
            return owner.typeof(name)
        if isinstance(owner, types.BaseNamedTuple) and name in owner.fields:
            return owner[owner.fields.index(name)]
        return self._remembered(self._context.resolve_getattr, owner, name)

    def resolve_setattr(self, owner: Any, name: str, value: Any) -> Any:
        return self._remembered(self._context.resolve_setattr, owner, name, value)

    def resolve_static_getitem(self, value: Any, index: Any) -> Any:
        if isinstance(value, Span):
            return None
        return self._context.resolve_static_getitem(value, index)

    def resolve_setitem(self, target: Any, index: Any, value: Any) -> Any:
        return self.resolve_function_type(operator.setitem, (target, index, value), {})

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        return self._remembered(
            self._signature, function, tuple(args), tuple(dict(keywords).items())
        )

    def _signature(self, function: Any, args: Any, keywords: Any) -> Any:
        if isinstance(function, Callee):
            return self._call_signature(function.callee, args, dict(keywords))
        is_indexing = function is operator.getitem or function is operator.setitem
        if is_indexing and isinstance(args[0], Span):
            return self._span_signature(function, *args)
        return self._context.resolve_function_type(function, args, dict(keywords))

    def _span_signature(self, function: Any, span: Span, *others: Any) -> Any:
        if not isinstance(others[0], types.Integer | types.Boolean):
            return None
        if function is operator.getitem:
            return span.dtype(span, types.int64)
        if function is operator.setitem and self._context.can_convert(others[1], span.dtype):
            return types.none(span, types.int64, span.dtype)
        return None

    def _call_signature(self, callee: Any, args: Any, keywords: dict[str, Any]) -> Any:
        if isinstance(callee, Subroutine):
            parameters = inspect.signature(callee.py_func)
            bound = parameters.bind(*args, **keywords).arguments
            args = tuple(
                _widened(
                    bound[name] if name in bound else self.resolve_value_type(parameter.default)
                )
                for name, parameter in parameters.parameters.items()
            )
            return self._return_type(callee, args)(*args).replace(pysig=parameters)
        if keywords:
            return None
        if isinstance(callee, Intrinsic):
            args = tuple(map(_widened, args))
            if callee.returns is simd.LIKE_FIRST:
                return args[0](*args)
            known = callee.returns in _RETURNS
            return (_RETURNS[callee.returns] if known else numba_type(callee.returns))(*args)
        return self._builtin_signature(callee, [types.unliteral(arg) for arg in args])

    def _builtin_signature(self, builtin: Any, args: list[Any]) -> Any:
        if builtin is len:
            is_sized = isinstance(args[0], Span | types.BaseTuple)
            return types.int64(*args) if is_sized else None
        if not all(isinstance(arg, types.Number | types.Boolean) for arg in args):
            return None
        if builtin is bool:
            return types.boolean(types.boolean)
        if builtin is range:
            is_exact = all(
                self._context.unify_types(arg, types.int64) == types.int64 for arg in args
            )
            return RANGE(*[types.int64] * len(args)) if is_exact else None
        common = self._context.unify_types(*args)
        return common(*[common] * len(args))


def _mark_constant_indices(func_ir: Any) -> None:
    """A constant index of a tuple decides a type."""

    def constant(variable: Any) -> int | None:
        match numba_internals.definitions(func_ir, variable):
            case [ir.Const(value=int(value)) | ir.Global(value=int(value))]:
                return value
        return None

    for block in func_ir.blocks.values():
        for statement in block.find_insts(ir.Assign):
            value = statement.value
            operation = value.op if isinstance(value, ir.Expr) else None
            if operation == "getitem" and (index := constant(value.index)) is not None:
                statement.value = ir.Expr.static_getitem(value.value, index, value.index, value.loc)


def infer_types(context: Typing, function: Any, args: Any) -> TypedFunction:
    func_ir = numba_internals.read_bytecode(function)
    if len(args) != func_ir.arg_count:
        raise TypeError(
            f"{function.__name__} takes {func_ir.arg_count} arguments, not {len(args)}."
        )
    _mark_constant_indices(func_ir)
    typed = numba_internals.with_types(context, func_ir, args)
    if isinstance(typed.return_type, types.Optional):
        raise TypingError(f"{function.__name__} returns a value only on some paths.")
    return typed
