"""Stands in for a GPU: NumPy for CuPy, and the emitted source built for the host.

A warp's 32 threads are coroutines, which take turns wherever they would wait for each other.
"""

import contextlib
import ctypes
import functools
import subprocess
import sys
import tempfile
import types

import numpy as np
import scipy.linalg

_PRELUDE = """
#include <math.h>
#include <ucontext.h>
#define __global__
#define __device__
#define __shared__ static
static struct { unsigned x; } blockIdx, threadIdx, blockDim = {32};
static ucontext_t scheduler, lanes[32];
static double posted[32];
static void __syncwarp() { swapcontext(&lanes[threadIdx.x], &scheduler); }
static double __shfl_sync(unsigned, double value, unsigned lane) {
  posted[threadIdx.x] = value, __syncwarp();
  value = lane < 32 ? posted[lane] : value, __syncwarp();
  return value;
}
#define __shfl_down_sync(mask, value, step) __shfl_sync(mask, value, threadIdx.x + step)
static bool __all_sync(unsigned, bool holds) {
  posted[threadIdx.x] = holds, __syncwarp();
  for (double other : posted) holds &= other != 0;
  return __syncwarp(), holds;
}
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
static void atomicAdd(double* place, double value) { *place += value; }
"""
_LAUNCH = """
static char stacks[32][1 << 18];
static const Port* table;
static long long rows, running;
static void start() { run(table, rows), --running; }
extern "C" void launch(const Port* ports, long long count) {
  for (table = ports, rows = count, blockIdx.x = 0; 32 * blockIdx.x < count; ++blockIdx.x) {
    for (running = 0; running < 32; ++running) {
      ucontext_t* lane = &lanes[running];
      getcontext(lane);
      lane->uc_stack = {stacks[running], 0, sizeof stacks[0]}, lane->uc_link = &scheduler;
      makecontext(lane, start, 0);
    }
    while (running)
      for (threadIdx.x = 0; threadIdx.x < 32; ++threadIdx.x)
        swapcontext(&scheduler, &lanes[threadIdx.x]);
  }
}
"""


@functools.cache
def _built(text):
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["c++", "-x", "c++", "-shared", "-fPIC", "-o", library.name, "-"]
        subprocess.run(command, input=_PRELUDE + text + _LAUNCH, text=True, check=True)
        return ctypes.CDLL(library.name).launch


class _Kernel:
    def __init__(self, text, name):
        self._text = text

    def compile(self):
        """Left to the first call, since a solve does not run all of its kernels."""

    def __call__(self, grid, block, arguments):
        table, count = arguments
        _built(self._text)(ctypes.c_void_p(table.data.ptr), ctypes.c_int64(count))


def _on_host(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_on_host, value))
    if type(value) is np.ndarray:
        raise TypeError("CuPy does not mix its arrays with NumPy's.")
    return value.view(np.ndarray) if isinstance(value, _Array) else value


def _on_device(function):
    def call(*arguments, **options):
        result = function(*_on_host(arguments), **{k: _on_host(v) for k, v in options.items()})
        return result.view(_Array) if isinstance(result, np.ndarray) else result

    return call


class _Array(np.ndarray):
    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _on_device(getattr(ufunc, method))(*arguments, **options)


def in_place(array):
    """An array of the GPU that shares the memory of one of NumPy's."""
    return array if array is None else array.view(_Array)


def _upload(array):
    return np.array(array).view(_Array)


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


def _modules():
    space = types.SimpleNamespace
    names = """arange argsort ascontiguousarray concatenate copyto maximum minimum ones reshape
        searchsorted sqrt unique where zeros"""
    cupy = _module(
        "cupy",
        **{name: _on_device(getattr(np, name)) for name in names.split()},
        empty=_on_device(lambda shape, dtype=float: np.full(shape, np.nan, dtype)),
        asarray=_upload,
        add=np.add,
        RawKernel=_Kernel,
        linalg=space(cholesky=_on_device(np.linalg.cholesky), solve=_on_device(np.linalg.solve)),
        get_default_memory_pool=lambda: space(free_bytes=int, used_bytes=int, get_limit=int),
        cuda=space(
            runtime=space(getDeviceCount=int, memGetInfo=lambda: (1 << 33, 1 << 33)),
            memory=space(OutOfMemoryError=MemoryError),
            nvrtc=space(getVersion=lambda: (13, 0)),
            cusolver=space(),
            cublas=space(),
        ),
    )
    triangular = _on_device(functools.partial(scipy.linalg.solve_triangular, check_finite=False))
    return [
        cupy,
        _module("cupyx", errstate=lambda linalg: contextlib.nullcontext()),
        _module("cupyx.scipy.linalg", solve_triangular=triangular),
    ]


@contextlib.contextmanager
def installed():
    """The back end is imported afresh within the block, and forgotten after it."""

    def take_out():
        names = [name for name in sys.modules if name.startswith(("cupy", "factree.backends.cuda"))]
        return {name: sys.modules.pop(name) for name in names}

    earlier = take_out()
    sys.modules.update({module.__name__: module for module in _modules()})
    try:
        yield
    finally:
        take_out()
        sys.modules.update(earlier)
