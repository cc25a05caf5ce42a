"""What all pictures share: colours, axes, and text that stays text."""

from typing import TYPE_CHECKING, Any

from factree.errors import MissingPackageError, VariableTypeError
from factree.markup import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# These stay apart for readers who confuse red and green.
BLUE = "#1f5fa8"
TEAL = "#2aa7a0"
AMBER = "#e09a1b"
RED = "#d1322d"
PURPLE = "#8156b8"
GREY = "#8a929c"
PALE = "#c5cad1"
SAND = "#eed3a0"
INK = "#22272e"
SERIES = BLUE, AMBER, TEAL, PURPLE, "#8c5a3c", "#d06ba8", INK


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise MissingPackageError(
            "This picture needs Matplotlib, which is factree's extra `plot`: pip install matplotlib"
        ) from None


def new_figure(width: float, height: float, *, shown: bool = True) -> "Figure":
    """Only a figure that is `shown` is known to pyplot, and so loads a window system."""
    require_matplotlib()
    if shown:
        from matplotlib import pyplot

        return pyplot.figure(figsize=(width, height), layout="constrained")
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def axes(ax: Any, width: float, height: float, projection: str | None = None) -> "Axes":
    """The axes that were given, or those of a new figure of this size."""
    if ax is None:
        return new_figure(width, height).add_subplot(projection=projection)
    if not hasattr(ax, "plot"):
        raise VariableTypeError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}.")
    given: Axes = ax
    return given


def literal(text: str) -> str:
    """Matplotlib would set what lies between two dollar signs as a formula, and leave a label
    that begins with an underscore out of the legend."""
    return " " * text.startswith("_") + printable(text).replace("$", r"\$")


def tidy(ax: "Axes") -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color=PALE, linewidth=0.4, alpha=0.6)
    ax.set_axisbelow(True)
