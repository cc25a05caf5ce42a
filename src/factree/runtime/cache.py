"""Where compiled code is kept between runs."""

import contextlib
import functools
import hashlib
import marshal
import os
from pathlib import Path

import platformdirs

from factree.runtime import host

_HERE = Path(__file__).parent
# What shapes the code of every kernel. A kernel's fingerprint covers the rest.
_COMPILER = "compiler/*.py", "cache.py", "machine_code.py", "native.py", "signature.py", "simd.py"
_CHECKSUM_SIZE = 32


@functools.cache
def folder() -> Path:
    """The folder for this build's compiled code. One that is read-only still serves what it has."""
    build = f"{host.PYTHON_ABI} {host.DESCRIPTION} {host.LANES} {host.CHECK_BOUNDS}"
    digest = hashlib.sha256(build.encode())
    for path in sorted(path for pattern in _COMPILER for path in _HERE.glob(pattern)):
        digest.update(path.read_bytes())
    root = os.environ.get("FACTREE_CACHE_DIR") or platformdirs.user_cache_dir("factree")
    path = Path(root, digest.hexdigest()[:16])
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path


def is_writable() -> bool:
    return os.access(folder(), os.W_OK)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{folder().name}/{name}".encode() + content).digest()


def load(name: str) -> list[bytes] | None:
    """What `store` kept under this name; None if it is absent, damaged or from another folder."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM_SIZE:]
    is_sound = _checksum(name, content) == stored[:_CHECKSUM_SIZE]
    return marshal.loads(content) if is_sound else None


def store(name: str, objects: list[bytes]) -> None:
    """Keep them if that is possible. The checksum makes a torn write read as absent."""
    content = marshal.dumps(objects)
    with contextlib.suppress(OSError):
        (folder() / name).write_bytes(_checksum(name, content) + content)
