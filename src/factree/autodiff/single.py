"""Runs a scalar formula on one value as a compiled function, since Python takes 20 ns a flop."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factree.autodiff import expr, llvm
from factree.autodiff.bulk import Formula
from factree.autodiff.program import Program


def _body_text(ports: Sequence[tuple[str, int, bool]]) -> str:
    """Fills the table of `autodiff/llvm.py` for one row, and calls `@formula`.

    A port is at a word of the entry's arguments or results, or at the address in that word.
    """
    lines = [f"%table = alloca i64, i64 {1 + 3 * len(ports)}"]
    words = ["ptr null"]
    for number, (source, word, is_indirect) in enumerate(ports):
        lines.append(f"%at{number} = getelementptr i64, ptr %{source}, i64 {word}")
        if is_indirect:
            lines.append(f"%data{number} = load ptr, ptr %at{number}")
        words += [f"ptr %{'data' if is_indirect else 'at'}{number}", "i64 0", "ptr null"]
    for number, content in enumerate(words):
        lines.append(f"%entry{number} = getelementptr i64, ptr %table, i64 {number}")
        lines.append(f"store {content}, ptr %entry{number}")
    lines += ["call void @formula(ptr %table, i64 0, i64 1)", "ret i32 0"]
    header = (
        "declare void @formula(ptr, i64, i64)",
        "define i32 @body(ptr %arguments, ptr %results) {",
    )
    return "\n".join([*header, *lines, "}"])


def compile_single(
    formula: Formula, *examples: Any, fills_last: bool = False
) -> Callable[..., Any]:
    """A function of arguments like the examples: tuples of floats, or arrays of doubles.

    It returns the results as a tuple, or with `fills_last` it writes them into its last argument
    and returns None. For arguments of other types it returns NotImplemented. The sizes of arrays
    are for the caller to check.
    """
    from factree.autodiff.launch import emitter_version
    from factree.runtime import machine_code, native, signature
    from factree.runtime.compiler import entry

    inputs = examples[:-1] if fills_last else examples
    tape = expr.Tape()
    scalars = [
        scalar
        for port, example in enumerate(inputs)
        for scalar in tape.inputs(port, math.prod(np.shape(example)))
    ]
    program = Program(len(inputs), [list(map(expr.number, formula(*scalars)))])
    arguments = signature.Group(tuple, tuple(map(signature.kind_of, examples)))
    ports = [
        ("arguments", word, type(kind) is signature.Array) for word, kind in arguments.offsets()
    ]
    body = _body_text(ports if fills_last else [*ports, ("results", 0, False)])

    def modules(name: str) -> list[str]:
        letters = "" if fills_last else "f" * len(program.outputs[0])
        result_class = None if fills_last else tuple
        text = entry.module_text(name, arguments, letters, result_class, keeps_gil=True)
        return [text, body, llvm.module_text(program, "formula", 1)]

    identity = f"{emitter_version()} {arguments} {body} {program.listing()}"
    address = native.address_of(identity, modules)
    return machine_code.builtin(address, examples, otherwise=lambda *_: NotImplemented)
