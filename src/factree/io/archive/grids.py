"""The grids of a saved graph. Each is stored once, and its factors name it by its number."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from numpy.typing import NDArray

from factree.core.grid import Grid, GridSpace
from factree.core.residual import Residual
from factree.errors import FormatError


def grids_of(residuals: Iterable[Residual]) -> dict[Grid, int]:
    spaces = (space for residual in residuals for space in residual.spaces)
    grids = dict.fromkeys(space.grid for space in spaces if isinstance(space, GridSpace))
    return {grid: number for number, grid in enumerate(grids)}


def require_compiled_constants(residual: Residual) -> None:
    """As data they would come from the file, and they decide which memory a look-up reads."""
    if residual.constants and residual.signature.has_grids:
        raise FormatError(
            f"{residual.name} takes a grid, and has read many different values from outside. "
            "To save it, pass such values as arguments."
        )


def describe_grids(
    grids: Iterable[Grid], arrays: MutableMapping[str, NDArray[Any]]
) -> list[dict[str, Any]]:
    entries = []
    for number, grid in enumerate(grids):
        arrays[f"grid{number}"] = grid.values
        entries.append(grid.settings())
    return entries


def restore_grids(entries: list[dict[str, Any]], arrays: Mapping[str, NDArray[Any]]) -> list[Grid]:
    return [Grid(arrays[f"grid{number}"], **entry) for number, entry in enumerate(entries)]
