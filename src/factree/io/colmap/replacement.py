"""Replaces the files of a model all at once, so that a kill leaves the old model or the new one.

The new files are written in a hidden folder. Each name in the model's folder then becomes a
symbolic link through `current`, which leads to hard links of the old files. One rename turns
`current` to the new files, and those then take the places of the links. So every program finds a
whole model at every moment.

Where the file system has no links, points3D goes first and comes last. Other programs then refuse
a model that is half replaced, and ours finishes it.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from factree.io.drafts import clear_drafts, draft_of, locked, naming

_STAGE = ".factree-model"
_LAST = "points3D"
_CURRENT = Path(_STAGE, "current")


def _lacks_points(folder: Path) -> bool:
    return not any((folder / _LAST).with_suffix(suffix).exists() for suffix in (".bin", ".txt"))


def _is_our_link(path: Path) -> bool:
    return path.is_symlink() and path.readlink() == _CURRENT / path.name


def _settle(folder: Path) -> None:
    """Leave the model that the folder now reads as in plain files, and remove the stage."""
    is_half_replaced = _lacks_points(folder)
    for file in sorted((folder / _CURRENT).glob("*"), key=lambda file: file.stem == _LAST):
        if is_half_replaced or _is_our_link(folder / file.name):
            file.replace(folder / file.name)
    for link in filter(_is_our_link, list(folder.iterdir())):  # to a file that the old model lacked
        link.unlink()
    shutil.rmtree(folder / _STAGE)


def _link(path: Path, target: Path, stage: Path) -> None:
    (stage / "link").symlink_to(target, target_is_directory=path.name == _CURRENT.name)
    (stage / "link").replace(path)


def _switch(folder: Path, names: list[str]) -> None:
    stage = folder / _STAGE
    try:
        for name in names:
            if (folder / name).exists():
                os.link((folder / name).resolve(), stage / "old" / name)
        _link(folder / _CURRENT, Path("old"), stage)
    except OSError:
        (stage / "new").replace(folder / _CURRENT)
        for name in names:
            if name.startswith(_LAST):
                (folder / name).unlink(missing_ok=True)
        return
    for name in names:
        _link(folder / name, _CURRENT / name, stage)
    _link(folder / _CURRENT, Path("new"), stage)


def _replace(folder: Path, contents: Mapping[str, Iterable[bytes]]) -> None:
    stage = folder / _STAGE
    if stage.exists():
        _settle(folder)
    clear_drafts(stage)
    stage.mkdir()
    try:
        for side in ("old", "new"):
            (stage / side).mkdir()
        for name, parts in contents.items():
            with naming(folder / name), draft_of(stage / "new" / name) as file:
                file.writelines(parts)
            if (folder / name).exists():
                shutil.copymode(folder / name, stage / "new" / name)
        _switch(folder, list(contents))
    finally:
        _settle(folder)


def replace_files(folder: Path, contents: Mapping[str, Iterable[bytes]]) -> None:
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        with locked(folder, wait=True):
            _replace(folder, contents)
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise


def finish_replacement(folder: Path) -> None:
    """Before reading. It changes nothing unless a kill left the model half replaced."""
    if _lacks_points(folder) and (folder / _CURRENT).exists():
        with locked(folder, wait=True):
            if (folder / _STAGE).exists():
                _settle(folder)
