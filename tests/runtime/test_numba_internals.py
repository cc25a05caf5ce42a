"""What runtime/numba_internals.py takes from Numba is still there, and no other file takes any.

Numba does not complain when a method that we override, or an attribute that we set, has been
renamed: the cache would just go unused. So each is looked up here.
"""

import inspect
import pkgutil
import re

import numba
import numpy as np
import pytest

from tests.support.places import ROOT

PARAMETERS = {
    "caching:NullCache.load_overload": "self sig target_context",
    "caching:NullCache.save_overload": "self sig cres",
    "ccallback:CFunc": "pyfunc sig locals options pipeline_class",
    "cgutils:do_boundscheck": "context builder ind dimlen",
    "cgutils:for_range_slice": "builder start stop step",
    "cgutils:get_or_insert_function": "module fnty name",
    "cgutils:make_anonymous_struct": "builder values",
    "cgutils:unpack_tuple": "builder tup",
    "codegen:get_host_cpu_features": "",
    "codegen:JITCodeLibrary": "codegen name",
    "codegen:JITCodeLibrary._finalize_final_module": "self",
    "codegen:JITCodeLibrary._optimize_final_module": "self",
    "codegen:JITCodeLibrary.get_pointer_to_function": "self name",
    "compiler:CompileResult._rebuild": "target_context",
    "compiler:CompileResult._reduce": "self",
    "compiler:Compiler.compile_extra": "self func",
    "compiler:Flags.get_mangle_string": "self",
    "compiler:Flags.summary": "self",
    "registry:CPUDispatcher": "py_func locals targetoptions pipeline_class",
    "registry:CPUDispatcher.get_call_template": "self args kws",
    "serialize:dumps": "obj",
    "typing.templates:AbstractTemplate.apply": "self args kws",
    "typing.templates:infer_global": "val",
}
ADVICE = f"Numba {numba.__version__} has changed this: update runtime/numba_internals.py."


@pytest.mark.parametrize(("name", "leading"), PARAMETERS.items())
def test_each_function_has_the_parameters_that_we_pass(name, leading):
    try:
        found = pkgutil.resolve_name(f"numba.core.{name}")
    except (ImportError, AttributeError):
        pytest.fail(f"numba.core.{name} is gone. {ADVICE}")
    expected = leading.split()
    assert list(inspect.signature(found).parameters)[: len(expected)] == expected, ADVICE


class Store(dict):
    load = dict.get
    store = dict.__setitem__


def test_code_comes_back_from_our_cache():
    from factree.runtime import numba_internals

    store = Store()
    for hits in (0, 1):
        compiled = numba_internals.compile_for_python(lambda x: x + 1, {"_nrt": False}, store)
        assert compiled(1) == numba_internals.sole_entry_point(compiled)(1) == 2
        assert (len(store), sum(compiled.stats.cache_hits.values())) == (1, hits), ADVICE
    numba_internals.compile_for_c(lambda a, b, c: None, {"_nrt": False}, store)
    assert len(store) == 2, ADVICE
    array = np.zeros(3)
    assert numba_internals.address_of_array(array) == array.ctypes.data, ADVICE


def test_no_other_file_uses_them():
    private = re.compile(r"numba\.(?!extending|__version__)\w+ import|mviewbuf|\.overloads\b")
    users = [path.name for path in (ROOT / "src").rglob("*.py") if private.search(path.read_text())]
    assert users == ["numba_internals.py"]
