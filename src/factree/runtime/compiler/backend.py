"""Links a kernel with its callees and its entry, into modules that need nothing of Numba to run."""

import functools
import math
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types

from factree.runtime.compiler import entry, lowering, numba_internals, optimizer
from factree.runtime.compiler.numba_internals import cgutils, empty_module, target_context
from factree.runtime.compiler.numba_types import WORD, load_argument, numba_type
from factree.runtime.signature import Group

_STATUS = ir.IntType(32)
# In instructions. A subroutine of the first size is too long to inline, so it may lie in another
# module. A module of the second takes a second to compile, which is worth a process.
_LONG_SUBROUTINE = 1000
_MODULE_SIZE = 30_000


def _wide_type(kind: Any) -> tuple[str, Any]:
    """The letter of a result's dtype, and the type of its word."""
    if isinstance(kind, types.Boolean):
        return "b", types.int64
    if isinstance(kind, types.Float):
        return "f", types.float64
    if not isinstance(kind, types.Integer):
        raise TypeError(f"A kernel returns numbers, or one tuple of them, not {kind}.")
    return ("i", types.int64) if kind.signed else ("u", types.uint64)


def _call(builder: Any, kernel: lowering.Function, args: list[Any]) -> tuple[Any, Any]:
    """Its status and its result."""
    context = target_context()
    description = kernel.description
    function = context.declare_function(builder.module, description)
    status, result = context.call_conv.call_function(
        builder, function, description.restype, description.argtypes, args
    )
    return status, result


def _c_entry(kernel: lowering.Function, arguments: Group, symbol: str) -> list[str]:
    module = empty_module("entry")
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD] * arguments.words), symbol)
    builder = ir.IRBuilder(function.append_basic_block())
    _call(builder, kernel, list(function.args))
    builder.ret_void()
    return [str(module)]


def _python_entry(kernel: lowering.Function, arguments: Group, symbol: str) -> list[str]:
    context = target_context()
    module = empty_module("body")
    body = ir.Function(module, ir.FunctionType(_STATUS, [WORD.as_pointer()] * 2), "body")
    body.attributes.add("noinline")  # the entry writes the words that are constant in here
    words, results = body.args
    builder = ir.IRBuilder(body.append_basic_block())
    args = [load_argument(context, builder, words, *member) for member in arguments.offsets()]
    status, result = _call(builder, kernel, args)

    returned = kernel.description.restype
    result_class = None
    if isinstance(returned, types.BaseTuple):
        result_class = getattr(returned, "instance_class", tuple)
        parts = list(zip(returned, cgutils.unpack_tuple(builder, result), strict=True))
    else:
        parts = [] if returned == types.none else [(returned, result)]
    letters = ""
    for word, (kind, value) in enumerate(parts):
        letter, wide = _wide_type(types.unliteral(kind))
        letters += letter
        value = context.cast(builder, value, kind, wide)
        builder.store(builder.bitcast(value, WORD), builder.gep(results, [WORD(word)]))
    builder.ret(builder.zext(status.is_error, _STATUS))
    return [str(module), entry.module_text(symbol, arguments, letters, result_class)]


@functools.cache
def _size(function: lowering.Function) -> int:
    """With the callees that may be inlined."""
    return function.size + sum(_size(callee) for callee in function.callees if not _is_long(callee))


def _is_long(function: lowering.Function) -> bool:
    return not function.description.inline and _size(function) > _LONG_SUBROUTINE


def _reached(roots: list[lowering.Function], past_long: bool) -> list[lowering.Function]:
    reached = list(roots)
    for function in reached:
        new = (callee for callee in function.callees if callee not in reached)
        reached += [callee for callee in new if past_long or not _is_long(callee)]
    return reached


def _divide(kernel: lowering.Function) -> list[list[lowering.Function]]:
    """The kernel, which comes first, and its long subroutines, in parts of about equal size."""
    long = list(filter(_is_long, _reached([kernel], past_long=True)))
    modules = math.ceil(sum(map(_size, [kernel, *long])) / _MODULE_SIZE)
    count = min(1 << (modules - 1).bit_length(), 1 + len(long))  # as counts of cores mostly are
    parts = [[kernel], *([] for _ in range(count - 1))]
    for function in sorted(long, key=_size, reverse=True):
        min(parts, key=lambda part: sum(map(_size, part))).append(function)
    return parts


def _module(texts: list[str], part: list[lowering.Function], exported: dict[str, str]) -> Any:
    """`exported` has the names by which the modules of one kernel know each other's functions."""
    module = llvm.parse_assembly(str(empty_module("part")))
    for text in texts:
        module.link_in(llvm.parse_assembly(text))
    for function in _reached(part, past_long=False):
        module.link_in(function.module, preserve=True)
        for library in function.numba_libraries:
            module.link_in(numba_internals.module_of(library), preserve=True)
    for value in (*module.functions, *module.global_variables):
        if value.name in exported:
            value.name = exported[value.name]
        elif not value.is_declaration:
            value.linkage = "linkonce_odr"
    module.verify()
    return module


def object_code(function: Any, arguments: Group, symbol: str, is_c_function: bool) -> list[bytes]:
    with numba_internals.compiling():
        kernel = lowering.lower(function, tuple(map(numba_type, arguments.members)), True)
        entries = (_c_entry if is_c_function else _python_entry)(kernel, arguments, symbol)
        parts = _divide(kernel)
        shared = [function for part in parts for function in part][1:] if len(parts) > 1 else []
        exported = {symbol: symbol} | {
            function.description.mangled_name: f"{symbol}.{number}"
            for number, function in enumerate(shared)
        }
        modules = [_module(entries if kernel in part else [], part, exported) for part in parts]
    return optimizer.all_object_code(modules)
