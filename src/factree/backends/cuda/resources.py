"""Whether CuPy, a GPU and CUDA's libraries are there, and how much of the GPU's memory is free."""

from factree.errors import DeviceError

_INSTALL = 'Install the extra "cuda" for CUDA 13, or "cuda12" for CUDA 12'


def require_gpu() -> None:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            f'device="cuda" needs CuPy, which could not be imported ({error}). {_INSTALL}.'
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f'device="cuda" needs an NVIDIA GPU and its driver, and CuPy found none ({error}).'
        ) from error
    try:
        cupy.cuda.nvrtc.getVersion()  # CuPy loads each library on its first use
    except RuntimeError as error:
        raise DeviceError(
            f'device="cuda" needs NVRTC, which CuPy could not load. {_INSTALL}.'
        ) from error


def require_dense_algebra() -> None:
    import cupy

    for library in ("cuSOLVER", "cuBLAS"):
        try:
            getattr(cupy.cuda, library.lower())
        except ImportError as error:
            raise DeviceError(
                f'"dense-schur" on a GPU needs {library}, which CuPy could not load. {_INSTALL}, '
                'or pass linear_solver="iterative-schur".'
            ) from error


def free_bytes() -> int:
    """What the GPU has free and what CuPy's pool holds unused, within the pool's limit."""
    import cupy

    pool = cupy.get_default_memory_pool()
    free: int = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    limit: int = pool.get_limit()
    return min(free, limit - int(pool.used_bytes())) if limit else free
