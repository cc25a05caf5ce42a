"""Kernels give what their Python gives, refuse what they cannot take, and are never stale."""

import math
import textwrap
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytest
from numpy.typing import NDArray

from factree.runtime import ahead, cache, fingerprint, machine_code, signature
from factree.runtime.arrays import Floats, Indices
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.memory import address_of_array
from tests.runtime.test_runtime import python

RECORD = np.dtype([("flag", np.bool_), ("tally", np.int32), ("weight", np.float64)])  # unaligned
PRIMES = np.array([2, 3, 5, 7])


class Limits(NamedTuple):
    least: float
    count: int


class Pair(NamedTuple):
    values: Floats
    order: Indices


class Job(NamedTuple):
    records: Annotated[NDArray[Any], RECORD]
    pair: Pair
    is_backward: bool


@subroutine
def _total(pair, step=1):
    values, order = pair
    total = 0.0
    for k in range(len(order) - 1 if step < 0 else 0, -1 if step < 0 else len(order), step):
        total = 2 * total + values[order[k]] ** 2 + values[k] ** 3
    return total


@kernel
def _exercise(job: Job, other: Floats, limits: Limits) -> Limits:
    pair = Pair(other, job.pair.order) if limits.count else job.pair
    least = min(limits.least, _total(pair, step=-2) if job.is_backward else _total(job[1]))
    for k in range(1, len(job.records)):
        record = job.records[k]
        record.flag = bool(record.tally) and not job.records[k - 1].flag
        record.tally = max(record.tally // 2, PRIMES[k % len(PRIMES)], -limits.count)
        record.weight = max(record.weight, other[k]) + min(other[k], record.weight)
    return Limits(least, limits.count + len(other))


@kernel
def _echo(flag, integer, real, array):
    return flag, integer, real, len(array), array[0]


@pytest.mark.parametrize("seed", range(8))
def test_a_kernel_computes_what_its_python_does(seed, monkeypatch):
    random = np.random.default_rng(seed)
    records = np.zeros(9, RECORD).view(np.recarray)
    records.tally = random.integers(-20, 20, 9)
    records.weight = random.choice([-1.0, 2.0, math.nan], 9)
    pair = Pair(random.integers(9, size=9) / 4, random.permutation(9)[: seed + 1].astype("i4"))
    rest = random.choice([0.5, 4.0, math.nan if seed > 5 else 1], 9), Limits(1e9, seed // 2 % 2)
    copy = records.copy()
    found = _exercise(Job(records, pair, bool(seed % 2)), *rest)
    monkeypatch.setitem(globals(), "_total", _total.py_func)
    expected = _exercise.py_func(Job(copy, pair, bool(seed % 2)), *rest)
    assert type(found) is Limits
    np.testing.assert_equal(tuple(found), tuple(expected))
    np.testing.assert_equal(records.tolist(), copy.tolist())


def test_a_kernel_in_several_modules_is_the_same_code_on_any_count_of_cores(monkeypatch):
    from factree.runtime.compiler import backend

    monkeypatch.setattr(backend, "_LONG_SUBROUTINE", 0)
    monkeypatch.setattr(backend, "_MODULE_SIZE", 1)
    monkeypatch.setattr(backend, "_size", lambda function: function.size)
    arguments = _exercise.annotated_arguments()
    name = "divided"
    monkeypatch.setenv("FACTREE_THREADS", "1")
    alone = backend.object_code(_exercise.py_func, arguments, name, False)
    monkeypatch.setenv("FACTREE_THREADS", "3")
    objects = backend.object_code(_exercise.py_func, arguments, name, False)
    assert objects == alone
    assert len(objects) > 1
    monkeypatch.setattr(cache, "load", lambda _: objects)
    pair = Pair(np.arange(3.0), np.array([2, 0, 1], np.int32))
    args = Job(np.zeros(0, RECORD), pair, False), np.ones(3), Limits(1e9, 0)
    with monkeypatch.context() as interrupted:
        interrupted.setattr(cache, "load", lambda _: [objects[-1], None])
        with pytest.raises(TypeError):
            machine_code.address_of(name, list)
    assert machine_code._abandoned_engines
    divided = machine_code.builtin(machine_code.address_of(name, list), args, otherwise=print)
    assert divided(*args) == Limits(4 * 4 + 2 * 1 + 9, 3)


def test_each_call_gets_the_code_for_its_own_types():
    calls = [
        (True, -(2**63), 0.5, np.full((2, 3), 1.5)),
        (np.False_, np.int32(-7), np.float32(0.25), np.full((), 2.5)),
        (False, np.uint64(2**64 - 1), 3, np.full(4, -3, np.int32)),
        (True, 1, 0.5, np.full(2, 7)),
    ]
    for *numbers, array in calls * 2:
        assert _echo(*numbers, array) == (*numbers, array.size, array.flat[0])
    assert _echo(*calls[0])[0] is True


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        ((True, 1, 0.5, np.ones(6)[::2]), TypeError, "contiguous"),
        ((True, 1, 0.5, np.ones((2, 3)).T), TypeError, "contiguous"),
        ((True, 1, 0.5, [1.0]), TypeError, "not list"),
        ((True, 1, 0.5), TypeError, "takes 4 arguments"),
        ((True, 2**63, 0.5, np.ones(1)), OverflowError, "too"),
    ],
)
def test_arguments_that_fit_no_code_are_refused(args, error, words):
    _echo(True, 1, 0.5, np.ones(1))
    with pytest.raises(error, match=words):
        _echo(*args)


def test_annotations_give_the_types_of_a_call():
    job = Job(np.zeros(1, RECORD), Pair(np.zeros(1), np.zeros(1, np.int32)), True)
    assert _exercise.annotated_arguments() == signature.kind_of((job, np.ones(1), Limits(0.0, 0)))


def test_the_address_of_an_array():
    view = np.zeros((4, 4))[1:, ::2]
    assert address_of_array(view) == view.ctypes.data


SOURCE = """
class Sizes(NamedTuple):
    first: int
    second: int

settings = type(np)("settings")
settings.SCALE = 2
TABLE = np.array([1.0, 2.0])

def _operation(code):
    return code.builder.add

@intrinsic(INTEGER)
def combine(code, a, b):
    return _operation(code)(a, b)

@inline
def scaled(x, offset=3):
    return combine(settings.SCALE * x, offset)

@kernel
def compiled(x):
    return scaled(Sizes(x, 0).first) + TABLE[1]  # a remark

def unrelated():
    return 10
"""


def fingerprint_of(source):
    namespace = {"__name__": "example"}
    header = """
        from typing import NamedTuple
        import numpy as np
        from factree.runtime.kernel import inline, kernel, subroutine
        from factree.runtime.simd import INTEGER, intrinsic
    """
    exec(textwrap.dedent(header) + source, namespace)
    return fingerprint.of_kernel(namespace["compiled"])


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("SCALE = 2", "SCALE = 2.0", True),
        ("2.0]", "2.5]", True),
        ("builder.add", "builder.sub", True),
        ("offset=3", "offset=4", True),
        ("* x", "+ x", True),
        ("@inline", "@subroutine", True),
        ("first: int\n    second", "second: int\n    first", True),
        ("# a remark", "\n\n", False),
        ("return 10", "return 11", False),
    ],
)
def test_the_fingerprint_follows_exactly_what_a_kernel_uses(old, new, matters):
    assert (fingerprint_of(SOURCE.replace(old, new)) != fingerprint_of(SOURCE)) == matters


SIZES = [1, 2]


@inline
def _from_a_list():
    return SIZES[0]


def test_a_value_that_the_fingerprint_misses_is_refused():
    with pytest.raises(Exception, match="the cache would miss a change"):
        kernel(lambda: _from_a_list())()


def test_cached_kernels_run_without_numba_or_scipy():
    script = """
import sys, factree as ft
ft.solve(ft.read("examples/streets.g2o"))
print(*{"numba", "scipy"} & sys.modules.keys())
"""
    python("-c", script)
    assert python("-c", script).stdout.split() == []


def test_the_kernels_that_commands_expect_exist():
    from factree.cli.main import _KERNELS

    patterns = {pattern for listed in _KERNELS.values() for pattern in listed}
    assert [pattern for pattern in patterns if not ahead.kernel_names([pattern])] == []


@pytest.mark.slow
@pytest.mark.parametrize("sabotage", ["", "sys.executable = '/absent/python'"])
def test_helpers_compile_what_is_expected_or_the_caller_does(tmp_path, sabotage):
    script = f"""
import sys, numpy as np
from factree.linear.records import dot, total_cost
from factree.runtime import ahead
{sabotage}
ahead.expect(["linear.records.dot"])
total_cost(np.ones(3))
from factree.runtime.compiler import backend
compile_here = backend.object_code
backend.object_code = lambda *args: print("here") or compile_here(*args)
print(dot(np.ones(3), np.ones(3)))
"""
    done = python("-c", script, FACTREE_CACHE_DIR=str(tmp_path), FACTREE_THREADS="2")
    assert done.stdout.split() == ["here", "3.0"][not sabotage :]
