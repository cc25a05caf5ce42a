"""Links a kernel with its callees and its entry, optimises it once, and emits object code.

The code needs nothing of Numba to run.
"""

from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils

from factree.runtime import machine_code
from factree.runtime.compiler import entry, lowering
from factree.runtime.compiler.numba_types import WORD, load_argument, numba_type
from factree.runtime.signature import Group

_STATUS = ir.IntType(32)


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
    context = lowering.target_context()
    description = kernel.description
    function = context.declare_function(builder.module, description)
    status, result = context.call_conv.call_function(
        builder, function, description.restype, description.argtypes, args
    )
    return status, result


def _c_entry(kernel: lowering.Function, arguments: Group, symbol: str) -> list[str]:
    module = kernel.create_ir_module("entry")
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD] * arguments.words), symbol)
    builder = ir.IRBuilder(function.append_basic_block())
    _call(builder, kernel, list(function.args))
    builder.ret_void()
    return [str(module)]


def _python_entry(kernel: lowering.Function, arguments: Group, symbol: str) -> list[str]:
    context = lowering.target_context()
    module = kernel.create_ir_module("body")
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


def _link(module: Any, function: lowering.Function, linked: set[Any]) -> None:
    if function not in linked:
        linked.add(function)
        module.link_in(function.module, preserve=True)
        for library in function.numba_libraries:
            module.link_in(library._get_module_for_linking(), preserve=True)
        for callee in function.callees:
            _link(module, callee, linked)


def linked_module(function: Any, arguments: Group, symbol: str, is_c_function: bool) -> Any:
    """Of a kernel and all that it calls, before optimisation."""
    with lowering.compiling():
        kernel = lowering.lower(function, tuple(map(numba_type, arguments.members)), True)
        first, *others = (_c_entry if is_c_function else _python_entry)(kernel, arguments, symbol)
        module = llvm.parse_assembly(first)
        for text in others:
            module.link_in(llvm.parse_assembly(text))
        _link(module, kernel, set())
    module.verify()
    return module


def object_code(function: Any, arguments: Group, symbol: str, is_c_function: bool) -> bytes:
    module = linked_module(function, arguments, symbol, is_c_function)
    machine = machine_code.target_machine(opt=2)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_interleaving = False  # most loops are short
    passes = llvm.create_pass_builder(machine, tuning)
    # LLVM would inline an internal function that has one caller, and optimise it a second time.
    machine_code.set_linkage(module, symbol, "linkonce_odr")
    passes.getModulePassManager().run(module, passes)
    machine_code.set_linkage(module, symbol, "internal")
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration and value.name.startswith(("numba_", "NRT_")):
            raise TypeError(f"{function.__name__} needs {value.name}, of Numba's own runtime.")
    code: bytes = machine.emit_object(module)
    return code
