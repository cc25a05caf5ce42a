"""Where the information matrix and its square root R have entries. It takes no values."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from factree.core.graph import Graph, require_graph
from factree.core.ordering import OrderingLike
from factree.core.problem import Problem
from factree.errors import InvalidValueError, LimitError
from factree.inspection import ordered_blocks
from factree.plot import style
from factree.symbolic.graph import Lists
from factree.symbolic.orderings import BlockGraph, cost_of
from factree.symbolic.ranges import spans_of
from factree.symbolic.tree import EliminationTree, clique_tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CELLS = 300  # along a side: few enough that none is lost between pixels
_MOST_SEPARATOR_VARIABLES = 100_000_000


def _matrix(lists: Lists, column_count: int) -> Any:
    from scipy.sparse import csr_array

    ones = np.ones(len(lists.items), np.bool_)
    shape = (len(lists.start) - 1, column_count)
    return csr_array((ones, lists.items, lists.start), shape)


def _cells_of_variables(tree: EliminationTree) -> Any:
    """A row for each variable, with the cells along a side that its unknowns fall in."""
    size = int(tree.size.sum())
    side = min(size, _MOST_CELLS)
    firsts = tree.size.cumsum() - tree.size
    first, last = (k[tree.position] * side // size for k in (firsts, firsts + tree.size - 1))
    counts = last - first + 1
    starts = np.concatenate([[0], counts.cumsum()])
    return _matrix(Lists(starts, spans_of(first, counts).astype(np.int32)), side)


def _information(blocks: BlockGraph, cells: Any) -> NDArray[np.bool_]:
    joined = cells.T @ (_matrix(blocks.neighbours, len(blocks.sizes)) @ cells + cells)
    return np.asarray(joined.toarray())


def _square_root(blocks: BlockGraph, tree: EliminationTree, cells: Any) -> NDArray[np.bool_]:
    if tree.separator_count[~tree.joins_parent].sum() > _MOST_SEPARATOR_VARIABLES:
        raise LimitError("In this order, R fills in too much to draw. Try another ordering.")
    cliques = clique_tree(blocks.factors, blocks.neighbours, tree)
    count = len(tree.order)
    cells = cells[cliques.order]
    frontals = (
        _matrix(Lists(cliques.first_frontal, np.arange(count, dtype=np.int32)), count) @ cells
    )
    columns = frontals + _matrix(cliques.separators, count) @ cells
    return np.asarray(np.triu((frontals.T @ columns).toarray()))


def sparsity(
    graph: Graph,
    ordering: OrderingLike = "auto",
    *,
    matrix: Literal["R", "information"] = "R",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the entries of R, with those that elimination fills in apart, or of the information.

    Past 300 unknowns a cell stands for several, and is marked if any of its entries is.
    """
    if matrix not in ("R", "information"):
        raise InvalidValueError(f"matrix must be 'R' or 'information', not {matrix!r}.")
    blocks, tree = ordered_blocks(Problem.of(require_graph(graph)), ordering)
    if not (size := int(blocks.sizes.sum())):
        raise InvalidValueError("There is no matrix to draw: no free variable is in a factor.")
    cells = _cells_of_variables(tree)
    given = _information(blocks, cells)
    if matrix == "R":
        kinds = _square_root(blocks, tree, cells) * (1 + ~given)
        entries = cost_of(blocks, tree).entries
    else:
        sizes = blocks.sizes.astype(np.int64)
        kinds = given.astype(np.int64)
        entries = sizes @ (sizes + _matrix(blocks.neighbours, len(sizes)) @ sizes)
    ax = style.axes(ax, 5, 5)
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    colours = ListedColormap(["white", style.BLUE, style.AMBER])
    ax.imshow(kinds, colours, vmin=0, vmax=2, interpolation="nearest", extent=(0, size, size, 0))
    ax.set_title(f"{matrix}: {entries:,} entries", fontsize="medium")
    if (kinds == 2).any():
        samples = [
            Patch(color=style.BLUE, label="information"),
            Patch(color=style.AMBER, label="fill-in"),
        ]
        ax.legend(handles=samples, loc="lower left", frameon=False, fontsize="small")
    ax.locator_params(nbins=4, integer=True)
    ax.tick_params(labelsize="small")
    return ax
