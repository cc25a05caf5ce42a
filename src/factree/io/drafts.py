"""The hidden files in which new content is written, and clearing away those that a kill left.

A writer holds a lock on its draft, which the system releases however the writer ends.
"""

import hashlib
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

_DRAFT = re.compile(r"\.factree-[0-9a-f]{12,}")

# Some cluster file systems lock only within one machine, where a neighbour's draft would look
# abandoned. So the draft of another file must also have been idle for this long.
_IDLE_SECONDS = 3600


if sys.platform == "win32":
    import ctypes

    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateMutexW.restype = ctypes.c_void_p
    _FOREVER = -1
    _OWNED = 0, 0x80  # the second if its last owner died

    def _lock(path: Path, wait: bool, stack: ExitStack) -> bool:
        """Windows cannot lock a folder, so a mutex is named after the path."""
        name = hashlib.sha256(os.fsencode(os.path.normcase(path.resolve()))).hexdigest()
        mutex = ctypes.c_void_p(_kernel32.CreateMutexW(None, False, f"factree-{name}"))
        stack.callback(_kernel32.CloseHandle, mutex)
        if is_held := _kernel32.WaitForSingleObject(mutex, _FOREVER if wait else 0) in _OWNED:
            stack.callback(_kernel32.ReleaseMutex, mutex)
        return is_held

else:
    import fcntl

    def _lock(path: Path, wait: bool, stack: ExitStack) -> bool:
        with suppress(OSError):
            access = os.O_RDONLY if path.is_dir() else os.O_RDWR  # NFS locks only for writers
            stack.callback(os.close, descriptor := os.open(path, access))
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
        return False


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Holds a file's or folder's lock, and gives whether it could."""
    with ExitStack() as stack:
        yield _lock(path, wait, stack)


def _prefix(target: Path) -> str:
    return ".factree-" + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]


def clear_drafts(target: Path) -> None:
    """Remove the drafts beside `target` whose writers are gone."""
    with suppress(OSError):
        names = os.listdir(target.parent)  # noqa: PTH208 - a Path for each file would be slow
        for draft in map(target.with_name, filter(_DRAFT.fullmatch, names)):
            with suppress(OSError):
                is_idle = time.time() - draft.stat().st_mtime > _IDLE_SECONDS
                if is_idle or draft.name.startswith(_prefix(target)):
                    with locked(draft, wait=False) as is_abandoned:
                        if is_abandoned:
                            draft.unlink()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error of the system names `path`, and not a draft that the user never heard of."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def draft_of(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` if the block ends well."""
    target = path.resolve()
    clear_drafts(target)
    with naming(path), ExitStack() as stack:
        while True:
            draft = target.with_name(_prefix(target) + secrets.token_hex(6))
            stack.callback(draft.unlink, missing_ok=True)
            file = stack.enter_context(draft.open("xb"))
            stack.enter_context(locked(draft, wait=True))
            if draft.exists():  # or another writer cleared it away before it was locked
                break
        with file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())  # where a full disk may show only now
        draft.replace(target)
