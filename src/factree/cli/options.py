"""What several commands share."""

import errno
from pathlib import Path
from typing import Annotated

import click

from factree import choices
from factree.cli.declare import Option

NOT_CONVERGED = 3

AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Dialect = Annotated[
    choices.Dialect | None,
    Option(help="What the file's weights, or g2o's views, mean."),
]
FormatOption = Annotated[
    choices.Format | None,
    Option(help="Of the output. By default its name decides."),
]
Initialize = Annotated[bool, Option(help="Look for a better start than the file's guess.")]
MaxIterations = Annotated[int | None, Option(min=0, help="Give up after this many steps.")]
Normalize = Annotated[bool, Option("--normalize", help="Rescale rows that do not sum to 1.")]
RobustFlag = Annotated[
    bool, Option("--robust", help="Find false measurements, and solve without them.")
]
SkipUnknown = Annotated[bool, Option("--skip-unknown", help="Leave out unknown records.")]
RepairInformation = Annotated[
    bool,
    Option(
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
        raise click.BadParameter(f"{option} needs a file of its own.")


def check_output(path: Path, format: str | None = None) -> None:
    """A folder passes, since a COLMAP model is one."""
    from factree.io.formats import check_name

    check_name(path, format)
    if not path.is_dir():
        check_place(path)
