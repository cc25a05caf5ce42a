"""Numba's private interfaces enter through one file, and are still as that file expects.

Nothing here imports the compiler, so these tests still run when a new Numba has broken it.
"""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import numba
import pytest

from tests.support.places import ROOT

COMPILER = ROOT / "src/factree/runtime/compiler"
INTERNALS = COMPILER / "numba_internals.py"
LINES = Path(__file__).with_name("numba_interfaces.txt").read_text().splitlines()
EXPECTED = [line for line in LINES if line and not line.startswith("#")]


def is_set_on_instances(owner, name):
    classes = owner.__mro__[:-1] if inspect.isclass(owner) else ()
    return any(re.search(rf"self\.{name} =", inspect.getsource(each)) for each in classes)


def as_installed(path):
    """The line that the list would have for it: its path, and its parameters if it is callable."""
    owner_path, name = path.rsplit(".", 1)
    try:
        owner = pkgutil.resolve_name(f"numba.core.{owner_path}")
    except (ImportError, AttributeError):
        return "gone"
    if not hasattr(owner, name):
        return path if is_set_on_instances(owner, name) else "gone"
    value = getattr(owner, name)
    if not callable(value):
        return path
    parameters = inspect.signature(value).parameters.values()
    plain = (parameter.replace(annotation=parameter.empty) for parameter in parameters)
    return f"{path}({', '.join(re.sub('=.*', '=...', str(parameter)) for parameter in plain)})"


def changes():
    found = {line: as_installed(line.partition("(")[0]) for line in EXPECTED}
    return [f"{line} is now {now}" for line, now in found.items() if now != line]


def test_numba_still_has_what_the_compiler_uses():
    if changed := changes():
        pytest.fail(f"In Numba {numba.__version__}, under numba.core:\n" + "\n".join(changed))


def test_a_removed_or_changed_interface_is_named(monkeypatch):
    monkeypatch.setattr("numba.core.ssa.reconstruct_ssa", lambda func_ir, passes: None)
    monkeypatch.delattr("numba.core.lowering.Lower._cast_var")
    assert {
        "ssa.reconstruct_ssa(func_ir) is now ssa.reconstruct_ssa(func_ir, passes)",
        "lowering.Lower._cast_var(self, var, ty) is now gone",
    } <= set(changes())


def files_that_import(module):
    importing = re.compile(rf"^\s*(from|import) {module}\b", re.MULTILINE)
    return {path for path in (ROOT / "src").rglob("*.py") if importing.search(path.read_text())}


def test_only_the_compiler_imports_numba_and_one_file_its_core():
    assert {path.parent for path in files_that_import("numba")} == {COMPILER}
    assert files_that_import(r"numba(\.(?!extending)\w+| import .*\bcore)") == {INTERNALS}


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def test_no_other_file_touches_a_private_attribute():
    for path in set(COMPILER.glob("*.py")) - {INTERNALS}:
        attributes = nodes(path, ast.Attribute)
        own = {node.name for node in nodes(path, ast.FunctionDef)}
        own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        private = {ast.unparse(node) for node in attributes if re.match("_[a-z]", node.attr)}
        assert private <= {f"self.{name}" for name in own}, path.name


def test_the_list_is_complete():
    """It has what the compiler asks of Numba's modules, contexts and lowering, or overrides."""
    listed = {part for line in EXPECTED for part in line.partition("(")[0].split(".")}
    imports = [node for node in nodes(INTERNALS, ast.ImportFrom) if node.module == "numba.core"]
    modules = {alias.name for node in imports for alias in node.names} - {"ir", "lowering"}
    owners = re.compile("|".join([*modules, "numba_ir", "inferer", r"(self\._?)?context"]))
    lowering = dir(pkgutil.resolve_name("numba.core.lowering.Lower"))
    used = {node.attr for node in nodes(INTERNALS, ast.Attribute) if node.attr.startswith("_")}
    for path in COMPILER.glob("*.py"):
        asked = [(ast.unparse(node.value), node.attr) for node in nodes(path, ast.Attribute)]
        used |= {name for owner, name in asked if owners.fullmatch(owner)}
        members = {name for owner, name in asked if owner in ("self", "super()", "writer")}
        for definition in nodes(path, ast.ClassDef):
            members |= {node.name for node in definition.body if isinstance(node, ast.FunctionDef)}
        used |= {name for name in members if name in lowering and not name.startswith("__")}
    assert used - listed == set()
