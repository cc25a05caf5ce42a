"""What several commands share."""

import errno
from pathlib import Path
from typing import Annotated

import typer

from factree import choices

NOT_CONVERGED = 3

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Dialect = Annotated[
    choices.Dialect | None,
    typer.Option(help="What the file's weights, or g2o's views, mean."),
]
FormatOption = Annotated[
    choices.Format | None,
    typer.Option(help="Of the output. By default its name decides."),
]
Initialize = Annotated[bool, typer.Option(help="Look for a better start than the file's guess.")]
MaxIterations = Annotated[int | None, typer.Option(min=0, help="Give up after this many steps.")]
Normalize = Annotated[bool, typer.Option("--normalize", help="Rescale rows that do not sum to 1.")]
RobustFlag = Annotated[
    bool, typer.Option("--robust", help="Find false measurements, and solve without them.")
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


def check_apart(option: str, path: Path, *others: Path | None) -> None:
    if path.resolve() in [other.resolve() for other in others if other]:
        raise typer.BadParameter(f"{option} needs a file of its own.")


def check_output(path: Path, format: str | None = None) -> None:
    """A folder passes, since a COLMAP model is one."""
    from factree.io.formats import check_name

    check_name(path, format)
    if not path.is_dir():
        check_place(path)
