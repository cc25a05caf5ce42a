"""Code for Windows, macOS and ARM is emitted here, and judged without running it."""

import multiprocessing
import pkgutil
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import factree as ft
from factree.runtime import ahead, machine_code, signature
from tests.support import cross_compiling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stands in for the other systems")


def process_for(baseline):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, cross_compiling.import_for, (baseline,))


@pytest.fixture
def open_arguments(monkeypatch):
    """The types that real solves pass to the kernels whose annotations leave some open."""
    seen = {}

    def watch(kernel):
        def entry(*args):
            seen[kernel.name] = signature.kind_of(args)
            return kernel._add_entry(*args)

        monkeypatch.setattr(kernel, "_entry", entry)

    for kernel in map(pkgutil.resolve_name, ahead.kernel_names(["*"])):
        if kernel.annotated_arguments() is None:
            watch(kernel)
    graph = ft.simulate_bundle(4, 40).graph
    for linear_solver in ("dense-schur", "sparse-schur", "iterative-schur"):
        ft.solve(graph, linear_solver=linear_solver, max_iterations=1)
    return seen


def outside_symbols(objects):
    lief = pytest.importorskip("lief")
    defined = set()
    undefined = set()
    for binary in map(lief.parse, objects):
        for symbol in binary.symbols:
            if binary.format == lief.Binary.FORMATS.ELF:
                is_undefined = symbol.shndx == 0
            else:
                is_undefined = symbol.category == symbol.CATEGORY.UNDEFINED
            (undefined if is_undefined else defined).add(symbol.name)
    return undefined - defined - {""}


@pytest.mark.slow
@pytest.mark.parametrize("baseline", cross_compiling.TRIPLES)
def test_every_kernel_links_on_windows_and_macos(baseline, open_arguments):
    pytest.importorskip("lief")
    with process_for(baseline) as process:
        for triple in cross_compiling.TRIPLES[baseline]:
            platform, prefix = ("darwin", "_") if "darwin" in triple else ("win32", "")
            known = {prefix + symbol for symbol in machine_code.imports(platform)}
            emitted = process.submit(cross_compiling.compile_all, triple, open_arguments).result()
            assert len(emitted) > len(ahead.kernel_names(["*"]))
            needed = set().union(*map(outside_symbols, emitted.values()))
            assert f"{prefix}Py_BuildValue" in needed
            assert needed - known == set(), triple
            with process_for(baseline) as loader:
                addresses = loader.submit(cross_compiling.relocate, triple, emitted, known).result()
            assert all(addresses.values())


@pytest.mark.slow
def test_frontal_assembly_keeps_to_vector_registers_on_neon():
    with process_for("armv8-a") as process:
        assembly = process.submit(cross_compiling.assembly_of_add_update).result()
    (loop,) = (block for block in re.split(r"\.LBB\w+:", assembly) if "fadd" in block)
    assert len(re.findall(r"\btbl\s", loop)) == 2
    assert len(re.findall(r"\bfadd\s+v\d+\.2d", loop)) == 2
    # No lane is moved singly, and none through the stack.
    assert not re.search(r"\bsp\b|\bd\d+\b|\.d\[", loop)
