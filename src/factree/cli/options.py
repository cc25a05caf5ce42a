"""What several commands share."""

import errno
from pathlib import Path


def check_output(path: Path) -> None:
    """Refuse before the work, not after it."""
    from factree.api import check_output_name

    check_output_name(path)
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "It is a folder", str(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder", str(path.parent))
