"""Where compiled code is kept between runs."""

import contextlib
import functools
import hashlib
import os
import re
from pathlib import Path

import numba
import platformdirs

from factree.runtime import host

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^from (factree[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_COMPILED = re.compile(rb"^@(kernel|inline|subroutine|intrinsic|addressable)", re.MULTILINE)


@functools.cache
def _source(module: str) -> bytes:
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    return path.read_bytes() if path.is_file() else b""


@functools.cache
def source_digest(module: str) -> bytes:
    """Of a module that holds compiled code, and of all such modules that it imports.

    Numba's own check misses an edit to a callee in another file.
    """
    digest = hashlib.sha256(_source(module))
    for origin, names in _IMPORT.findall(_source(module)):
        submodules = [origin + b"." + name for name in re.findall(rb"\w+", names)]
        is_package = not _source(origin.decode())
        for imported in map(bytes.decode, submodules if is_package else [origin]):
            if _COMPILED.search(_source(imported)):
                digest.update(source_digest(imported))
    return digest.digest()


@functools.cache
def folder() -> Path:
    """The folder for this build's compiled code. One that is read-only still serves what it has."""
    build = f"{host.PYTHON_ABI} {numba.__version__} {host.DESCRIPTION} {host.CHECK_BOUNDS}"
    digest = hashlib.sha256(build.encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    root = os.environ.get("FACTREE_CACHE_DIR") or platformdirs.user_cache_dir("factree")
    path = Path(root, digest.hexdigest()[:16])
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path


def is_writable() -> bool:
    return os.access(folder(), os.W_OK)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def load(name: str) -> bytes | None:
    """What `store` kept under this name; None if it is absent or damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    return stored[32:] if _checksum(name, stored[32:]) == stored[:32] else None


def store(name: str, content: bytes) -> None:
    """Keep `content` if that is possible. The checksum makes a torn write read as absent."""
    with contextlib.suppress(OSError):
        (folder() / name).write_bytes(_checksum(name, content) + content)
