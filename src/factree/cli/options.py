"""What several commands share."""

import errno
from pathlib import Path
from typing import Annotated

import typer

from factree import choices

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Dialect = Annotated[
    choices.Dialect | None,
    typer.Option(help="What the file's weights, or g2o's views, mean."),
]
FormatOption = Annotated[
    choices.Format | None,
    typer.Option(help="Of the output. By default its name decides."),
]
SkipUnknown = Annotated[bool, typer.Option("--skip-unknown", help="Leave out unknown records.")]
RepairInformation = Annotated[
    bool,
    typer.Option(
        "--repair-information", help="Set negative eigenvalues of information matrices to zero."
    ),
]


def check_place(path: Path) -> None:
    """Refuse before the work, not after it."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "It is a folder", str(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder", str(path.parent))


def check_output(path: Path, format: str | None = None) -> None:
    """A folder passes, since a COLMAP model is one."""
    from factree.io.formats import check_name

    check_name(path, format)
    if not path.is_dir():
        check_place(path)
