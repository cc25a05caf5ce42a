"""Compiles factree's code for another architecture, in a process that can then run none of it.

`import_for` must come before any other use of factree, since the target shapes kernels at import.
"""

import contextlib
import ctypes
import inspect
import pkgutil
from unittest import mock

import llvmlite.binding as llvm

# As llvmlite does on Windows, where its loader takes only ELF.
TRIPLES = {
    "x86-64": ["x86_64-pc-windows-msvc-elf", "x86_64-apple-darwin22"],
    "armv8-a": ["aarch64-pc-windows-msvc-elf", "arm64-apple-darwin22"],
}


def import_for(baseline):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with (
        mock.patch.dict("os.environ", FACTREE_CPU=baseline),
        mock.patch.object(llvm, "get_process_triple", return_value=TRIPLES[baseline][0]),
    ):
        import factree.runtime.host  # noqa: F401


@contextlib.contextmanager
def emitting(triple):
    """Gives a dictionary, which gets the objects of each function in place of the loader."""
    from factree.runtime import ahead, host, machine_code
    from factree.runtime.compiler import optimizer

    emitted = {}
    object_code = optimizer.object_code

    def retargeted(module):
        machine = machine_code.target_machine(opt=2)
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        return object_code(module)

    def collect(name, emit):
        emitted[name] = emit()
        return 0

    with (
        mock.patch.object(host, "TRIPLE", triple),
        mock.patch.object(ahead, "helper_count", return_value=0),
        mock.patch.object(optimizer, "object_code", retargeted),
        mock.patch.object(machine_code, "address_of", collect),
    ):
        yield emitted


def compile_kernels(arguments_of):
    """`arguments_of` has the types of those kernels whose annotations leave some open."""
    from factree.core import dense_factor
    from factree.runtime import ahead

    for name in ahead.kernel_names(["*"]):
        kernel = pkgutil.resolve_name(name)
        kernel.address(kernel.annotated_arguments() or arguments_of[name])
    dense_factor._jacobians.__wrapped__()  # one with C's convention


def compile_traced():
    """Every operation, in vectors and singly; a large stack frame; code too long to optimise."""
    import factree as ft
    from factree.autodiff import expr
    from factree.autodiff.launch import compile_program
    from factree.autodiff.program import Program
    from factree.autodiff.single import compile_single
    from factree.runtime import native

    def every_operation(a, b, c):
        less, equal = expr.apply("lt", a, b), expr.apply("eq", b, c)
        terms = [expr.apply("entry", a, 1.0, 2.0)]
        for op, meaning in expr.MEANINGS.items():
            if op not in ("entry", "where"):
                count = getattr(meaning, "nin", None) or len(inspect.signature(meaning).parameters)
                operands = (less, equal) if op in ("and", "or", "not") else (a, b, c)
                term = expr.apply(op, *operands[:count])
                terms.append(expr.where(term, a, b) if op in expr.CONDITIONS else term)
        return terms

    compile_single(every_operation, (1.0, 2.0, 3.0))
    x = ft.Variables("x", ft.SE3)
    form = ft.between(x[0], x[1], ft.SE3.identity(), noise=ft.Noise.sigma(1.0)).form
    hessian = form.outputs("hessian", (False, False))
    programs = [
        Program(1, [every_operation(*expr.Tape().inputs(0, 3))]),
        Program(len(form.residual.spaces) + 3, hessian, frozenset({0, 1})),
    ]
    for program in programs:
        compile_program(program)
        with mock.patch.object(native, "_MOST_LINES_OPTIMIZED", 0):
            compile_program(Program(program.input_count, program.outputs, sequential=True))


def compile_all(triple, arguments_of):
    """A list of objects for each function."""
    with emitting(triple) as emitted:
        compile_traced()
        compile_kernels(arguments_of)
    return emitted


def relocate(triple, emitted, symbols):
    """Has LLVM's loader place the code, and gives each function's address. A failure aborts."""
    for symbol in symbols:
        llvm.add_symbol(symbol, ctypes.cast(ctypes.pythonapi.Py_DecRef, ctypes.c_void_p).value)
    machine = llvm.Target.from_triple(triple).create_target_machine(jit=True)
    module = llvm.parse_assembly("")
    module.triple = triple
    engine = llvm.create_mcjit_compiler(module, machine, use_lmm=not triple.startswith("x86"))
    addresses = {}
    for name, objects in emitted.items():
        for code in objects:
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses[name] = engine.get_function_address(name)
    engine.detach()  # unloading would hand foreign unwind tables to this system
    return addresses


def assembly_of_add_update():
    """For ARM Linux: the innermost loop that adds a child's update to a front."""
    from factree.linear import front
    from factree.runtime import machine_code
    from factree.runtime.arrays import Floats, Indices
    from factree.runtime.kernel import kernel

    @kernel
    def assemble(storage: Floats, parent: front.Front, child: front.Front, targets: Indices):
        front.add_update(storage, parent, 0, parent.row_count, child, targets, 0)

    def as_text(machine, module):
        return machine.emit_assembly(module)

    with (
        emitting("aarch64-unknown-linux-gnu") as emitted,
        mock.patch.object(type(machine_code.target_machine(2)), "emit_object", as_text),
    ):
        assemble.load()
    ((text,),) = emitted.values()
    return text
