"""Pictures: Matplotlib figures, Graphviz text, a report in one HTML page, and Rerun."""

from factree.plot.charts import convergence, residuals
from factree.plot.figures import orderings, overview
from factree.plot.graphviz import dot
from factree.plot.maps import map as map
from factree.plot.matrices import sparsity
from factree.plot.reports import report
from factree.plot.rerun_log import rerun

# A star import must not hide the built-in `map`.
__all__ = [
    "convergence",
    "dot",
    "orderings",
    "overview",
    "report",
    "rerun",
    "residuals",
    "sparsity",
]
