"""`factree deform`"""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import click

import factree
from factree.cli.declare import Argument, Option
from factree.cli.options import check_apart, check_place
from factree.errors import FactreeError, FormatError

if TYPE_CHECKING:
    from factree.geometry.spatial import SE3
    from factree.io.ply import Ply


def _bent(
    file: Path, before: "SE3", after: "SE3", seen_from: str | None, spacing: float | None
) -> "Ply":
    from factree.io.ply import Ply

    ply = Ply(file)
    indices: Any = seen_from
    if seen_from not in (None, "nearest"):
        indices = ply.column(indices)
        if ((indices == indices.round()) & (abs(indices) < 2**31)).all():
            indices = indices.astype(int)  # many programs write every property as a float
    normals = ply.normals
    try:
        moved = factree.deform(
            ply.points, before, after, seen_from=indices, normals=normals, spacing=spacing
        )
    except FactreeError as error:
        raise type(error)(f"{file}: {error}") from None
    ply.move(*((moved, None) if normals is None else moved))
    return ply


def _merged(files: list[Path], motions: "SE3") -> "Ply":
    from factree.io.ply import Ply

    if len(files) != len(motions):
        raise FormatError(
            f"Merging takes a file for each of the {len(motions):,} poses, not {len(files):,}. To "
            "bend a whole map, give one file and --before."
        )
    names = list(map(str, files))
    by_number = sorted(names, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(30), name))
    if sorted(names) == names != by_number:
        raise click.BadParameter(
            "The files are in the order of their letters, in which 10 comes before 2. Give them "
            "in the order of the poses, or pad their numbers with zeros."
        )
    parts = list(map(Ply, files))
    for part, motion in zip(parts, motions, strict=True):
        normals = part.normals
        part.move(motion @ part.points, None if normals is None else motion.rotation @ normals)
    if len(parts) > 1:
        parts[0].extend(parts[1:])
    return parts[0]


def deform(
    files: Annotated[
        list[Path], Argument(help="A PLY file of the map, or one for each keyframe in order.")
    ],
    after: Annotated[Path, Option(help="The corrected poses: TUM, KITTI or a graph file.")],
    output: Annotated[Path, Option("--output", "-o", help="Write the map here, as PLY.")],
    before: Annotated[
        Path | None,
        Option(help="The poses that placed the points. Without it, each is in its own frame."),
    ] = None,
    seen_from: Annotated[
        str | None,
        Option(help="The vertices' property that holds the index of their pose, or nearest."),
    ] = None,
    spacing: Annotated[
        float | None, Option(help="The distance between the deformation graph's nodes.")
    ] = None,
) -> None:
    """Bend a cloud or mesh to follow corrected poses, or merge keyframes' clouds into a map."""
    from factree.io.trajectory_reader import read_before_and_after, read_poses

    check_place(output)
    check_apart("--output", output, before, after)
    if output.suffix.lower() != ".ply":
        raise click.BadParameter("The name of the output must end in .ply.")
    if before and len(files) == 1:
        ply = _bent(files[0], *read_before_and_after(before, after), seen_from, spacing)
    elif seen_from or spacing is not None:
        raise click.BadParameter("--seen-from and --spacing need one file and --before.")
    elif before:
        old, new = read_before_and_after(before, after)
        ply = _merged(files, new @ old.inverse())
    else:
        ply = _merged(files, read_poses(after).poses)
    ply.write(output)
    print(f"Wrote {len(ply.column('x')):,} points to {output}.", file=sys.stderr)
