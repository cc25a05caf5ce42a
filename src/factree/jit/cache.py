"""Where compiled code is kept between runs."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import numba
import platformdirs

from factree.jit import host


@functools.cache
def folder() -> Path:
    """The folder for this build's compiled code. One that is read-only still serves what it has.

    Numba's own check misses an edit to a callee in another file, so the folder is named by a hash
    of every source file that holds compiled code.
    """
    build = f"{host.PYTHON_ABI} {numba.__version__} {host.DESCRIPTION} {host.CHECK_BOUNDS}"
    digest = hashlib.sha256(build.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if path.parent.name == "jit" or any(
            mark in source for mark in (b"\n@kernel", b"\n@inline", b"\n@intrinsic")
        ):
            digest.update(source)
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
