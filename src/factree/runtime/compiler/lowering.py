"""From Numba's typed form to LLVM: a module for each function, which kernels link together."""

import functools
import itertools
import operator
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types

from factree.runtime import simd
from factree.runtime.callees import Intrinsic, Subroutine
from factree.runtime.compiler import numba_internals
from factree.runtime.compiler.inference import Typing, infer_types
from factree.runtime.compiler.numba_internals import cgutils, target_context
from factree.runtime.compiler.numba_internals import ir as numba_ir
from factree.runtime.compiler.numba_types import (
    RANGE,
    TILE,
    VECTOR,
    WORD,
    Argument,
    Callee,
    RangeIterator,
    Span,
    load_argument,
)

_serial_numbers = itertools.count()


class Function:
    """The code of a function for one signature. It stands in for Numba's library too."""

    def __init__(self, description: Any) -> None:
        self.description = description
        self.module: Any = None
        self.can_fail = False
        self.size = 0  # in instructions
        self.callees: dict[Function, None] = {}
        self.numba_libraries: dict[Any, None] = {}

    def create_ir_module(self, name: str) -> Any:
        return numba_internals.empty_module(name)

    def add_linking_library(self, library: Any) -> None:
        self.numba_libraries[library] = None


@functools.cache
def _typing() -> Typing:
    return Typing(target_context().typing_context, _return_type)


def _return_type(callee: Subroutine, args: Any) -> Any:
    return lower(callee.py_func, args, callee.is_inline).description.restype


@functools.cache
def lower(function: Any, args: Any, is_inline: bool) -> Function:
    context = target_context()
    typed = infer_types(_typing(), function, args)
    symbol = f"{function.__name__}.{next(_serial_numbers)}"
    lowered = Function(numba_internals.describe(typed, symbol, is_inline))
    with context.push_code_library(lowered):
        writer = _Writer(context, lowered, lowered.description, typed.ir, metadata={})
        writer.write_function()
    lowered.can_fail = any(map(numba_internals.is_failure, writer.function.blocks))
    lowered.size = sum(len(block.instructions) for block in writer.function.blocks)
    lowered.module = llvm.parse_assembly(str(writer.module))
    return lowered


def call(context: Any, builder: Any, callee: Function, args: Any) -> Any:
    """Returns its result. The calling function returns the status of a failure."""
    description = callee.description
    function = context.declare_function(builder.module, description)
    if callee.can_fail:
        signature = description.restype(*description.argtypes)
        return context.call_internal(builder, description, signature, args)
    result = cgutils.alloca_once(builder, function.args[0].type.pointee)
    packed = context.get_arg_packer(description.argtypes).as_arguments(builder, args)
    builder.call(function, [result, function.args[1].type(None), *packed])
    return context.get_returned_value(builder, description.restype, builder.load(result))


class _Writer(numba_internals.Lower):
    """Numba's lowering, with direct code for spans, records, arguments, ranges and callees."""

    def _code(self) -> simd.Code:
        check = functools.partial(cgutils.do_boundscheck, self.context, self.builder)
        return simd.Code(self.builder, check)

    def _cast(self, value: Any, source: Any, target: Any) -> Any:
        if source == target:
            return value
        if target == types.boolean and isinstance(source, types.Integer):
            return self.builder.icmp_unsigned("!=", value, value.type(0))
        if isinstance(source, Argument):
            members = [self._member(value, source, index) for index in range(len(source))]
            value = self.context.make_tuple(self.builder, source.by_value, members)
            source = source.by_value
        return self.context.cast(self.builder, value, source, target)

    def load(self, variable: Any, kind: Any) -> Any:
        return self._cast(self.loadvar(variable.name), self.typeof(variable.name), kind)

    def lower_block(self, block: Any) -> None:
        for statement in block.body:
            self.loc = statement.loc
            if isinstance(statement, numba_ir.Assign):
                name = statement.target.name
                self.storevar(self.lower_assign(self.typeof(name), statement), name)
            elif isinstance(statement, numba_ir.SetAttr):
                kind = self.typeof(statement.target.name).typeof(statement.attr)
                field = self._field(statement.target, statement.attr)
                self.context.pack_value(
                    self.builder, kind, self.load(statement.value, kind), *field
                )
            else:
                self.lower_inst(statement)

    def lower_assign(self, kind: Any, statement: Any) -> Any:
        if isinstance(statement.value, numba_ir.Var):
            return self.load(statement.value, kind)
        if isinstance(statement.value, numba_ir.Global) and isinstance(kind, Span):
            return self._constant_span(kind, statement.value.value)
        return super().lower_assign(kind, statement)

    def _constant_span(self, kind: Span, array: Any) -> Any:
        element = self.context.get_data_type(kind.dtype)
        content = ir.ArrayType(element, array.size)(array.ravel().tolist())
        table = cgutils.global_constant(self.module, "table", content)
        return simd.struct(self.builder, table.bitcast(element.as_pointer()), WORD(array.size))

    def lower_expr(self, kind: Any, expression: Any) -> Any:
        operand = numba_internals.operand_of(expression)
        if not isinstance(operand, numba_ir.Var):
            return super().lower_expr(kind, expression)
        owner = self.typeof(operand.name)
        builder = self.builder
        match expression.op, owner:
            case "getattr", types.Module() if isinstance(kind, Callee):
                return self.context.get_dummy_value()
            case "getattr", types.Record():
                result = owner.typeof(expression.attr)
                value = self.context.unpack_value(
                    builder, result, *self._field(operand, expression.attr)
                )
            case "getattr" | "static_getitem", Argument():
                is_named = expression.op == "getattr"
                index = owner.fields.index(expression.attr) if is_named else expression.index
                result = owner[index]
                value = self._member(self.loadvar(operand.name), owner, index)
            case "getitem" | "static_getitem", Span():
                index = expression.index if expression.op == "getitem" else expression.index_var
                result = owner.dtype
                value = self.context.unpack_value(builder, result, self._element(operand, index))
            case "getiter", _ if owner == RANGE:
                return self._iterator(self.loadvar(operand.name))
            case "iternext", RangeIterator():
                return self._next(self.loadvar(operand.name))
            case "pair_first" | "pair_second", _:
                is_second = expression.op == "pair_second"
                return builder.extract_value(self.loadvar(operand.name), int(is_second))
            case "cast", _:
                return self.load(operand, kind)
            case _:
                return super().lower_expr(kind, expression)
        return self._cast(value, result, kind)

    def _member(self, words: Any, owner: Argument, index: int) -> Any:
        offset, member = list(owner.group.offsets())[index]
        return load_argument(self.context, self.builder, words, offset, member)

    def _field(self, record: Any, name: str) -> tuple[Any, int | None]:
        """Its address and its alignment. Numba's goes through integers, which hides its origin."""
        owner = self.typeof(record.name)
        place = [WORD(0), WORD(owner.offset(name))]
        address = self.builder.gep(self.loadvar(record.name), place, inbounds=True)
        stored = self.context.get_data_type(owner.typeof(name))
        return self.builder.bitcast(address, stored.as_pointer()), None if owner.aligned else 1

    def _element(self, span: Any, index: Any) -> Any:
        return self._code().pointer(self.loadvar(span.name), self.load(index, types.int64))

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> None:
        kind = signature.args[0].dtype
        self.context.pack_value(
            self.builder, kind, self.load(value, kind), self._element(target, index)
        )

    def _iterator(self, bounds: Any) -> Any:
        start, stop, step = (self.builder.extract_value(bounds, field) for field in range(3))
        return simd.struct(self.builder, cgutils.alloca_once_value(self.builder, start), stop, step)

    def _next(self, iterator: Any) -> Any:
        builder = self.builder
        cell, stop, step = (builder.extract_value(iterator, field) for field in range(3))
        value = builder.load(cell)
        builder.store(builder.add(value, step, flags=["nsw"]), cell)
        is_inside = builder.select(
            builder.icmp_signed(">", step, WORD(0)),
            builder.icmp_signed("<", value, stop),
            builder.icmp_signed(">", value, stop),
        )
        return simd.struct(builder, value, is_inside)

    def _operate(self, operation: Any, kinds: Any, operands: Any) -> Any:
        typing = _typing()
        function = typing.resolve_value_type(operation)
        signature = typing.resolve_function_type(function, kinds, {})
        return self.context.get_function(function, signature)(self.builder, operands)

    def lower_binop(self, kind: Any, expression: Any, operation: Any) -> Any:
        signature = self.fndesc.calltypes[expression]
        variables = expression.lhs, expression.rhs
        kinds = signature.args
        if operation is operator.pow and self.typeof(expression.rhs.name) == types.literal(2):
            operation = operator.mul  # Numba would compile a loop, and leave LLVM to fold it
            variables = expression.lhs, expression.lhs
            kinds = signature.return_type, signature.return_type
        result = self._operate(operation, kinds, list(map(self.load, variables, kinds)))
        return self._cast(result, signature.return_type, kind)

    def lower_call(self, kind: Any, expression: Any) -> Any:
        function = self.typeof(expression.func.name)
        if not isinstance(function, Callee):
            return super().lower_call(kind, expression)
        signature = self.fndesc.calltypes[expression]
        args = self.fold_call_args(
            function, signature, expression.args, expression.vararg, expression.kws
        )
        callee = function.callee
        if isinstance(callee, Subroutine):
            lowered = lower(callee.py_func, signature.args, callee.is_inline)
            self.library.callees[lowered] = None
            result = call(self.context, self.builder, lowered, args)
        elif isinstance(callee, Intrinsic):
            result = self._intrinsic(callee, signature, args)
        else:
            result = self._builtin(callee, signature.args[0], args)
        return self._cast(result, signature.return_type, kind)

    def _intrinsic(self, callee: Intrinsic, signature: Any, args: Any) -> Any:
        builder = self.builder

        def wrapped(kind: Any, value: Any) -> Any:
            if kind == TILE:
                return [simd.Vector(builder, part) for part in cgutils.unpack_tuple(builder, value)]
            return simd.Vector(builder, value) if kind == VECTOR else value

        result = callee.py_func(self._code(), *map(wrapped, signature.args, args))
        if signature.return_type == TILE:
            return self.context.make_tuple(builder, TILE, [vector.value for vector in result])
        if signature.return_type == types.none:
            return self.context.get_dummy_value()
        return result.value if signature.return_type == VECTOR else result

    def _builtin(self, builtin: Any, kind: Any, args: Any) -> Any:
        builder = self.builder
        if builtin is bool:
            return args[0]
        if builtin is len:
            return builder.extract_value(args[0], 1) if isinstance(kind, Span) else WORD(len(kind))
        if builtin is range:
            start, stop = (WORD(0), args[0]) if len(args) == 1 else args[:2]
            return simd.struct(builder, start, stop, args[2] if len(args) == 3 else WORD(1))
        # As in Python, the earlier operand stays unless the later beats it, which a NaN never does.
        beats = operator.lt if builtin is min else operator.gt
        best = args[0]
        for other in args[1:]:
            best = builder.select(self._operate(beats, (kind, kind), (other, best)), other, best)
        return best
