"""Each picture from a solved graph to the bytes of a PNG, and the report in a browser."""

import atexit
import functools
import io
import shutil

import factree as ft
from benchmarks.common import SCRATCH
from benchmarks.features.inputs import NODES, gtsam_graph, net_file, pose_file
from benchmarks.features.job import Job

POSES = 100, 3000, 100_000
PAGE = SCRATCH / "report.html"


@functools.cache
def _solved(poses):
    graph = ft.read(pose_file(poses))
    return graph, ft.solve(graph)


def _rendered(draw):
    from matplotlib.figure import Figure

    def job():
        figure = Figure()
        draw(figure.add_subplot())
        figure.savefig(io.BytesIO(), format="png")

    return job


def _map(poses):
    solution = _solved(poses)[1]
    return _rendered(lambda ax: ft.plot.map(solution, ax=ax))


def _gtsam_map(poses):
    """Its plots draw each pose's axes, and no edges."""
    from gtsam.utils.plot import plot_pose2_on_axes

    values = gtsam_graph(poses)[1]
    return _rendered(lambda ax: [plot_pose2_on_axes(ax, values.atPose2(k)) for k in range(poses)])


def _sparsity(poses):
    graph = _solved(poses)[0]
    return _rendered(lambda ax: ft.plot.sparsity(graph, ax=ax))


def _report(poses):
    return functools.partial(ft.plot.report, PAGE, *_solved(poses))


def _net_report(nodes):
    return functools.partial(ft.plot.report, PAGE, ft.discrete.read(net_file(nodes, ".bif")))


@functools.cache
def _tab():
    from playwright.sync_api import sync_playwright

    playwright = sync_playwright().start()
    atexit.register(playwright.stop)
    return playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


def _open(poses):
    _report(poses)()
    return functools.partial(_tab().goto, PAGE.as_uri())


def _redraw(poses):
    _open(poses)()
    return functools.partial(_tab().evaluate, "draw(false); pen.getImageData(0, 0, 1, 1).width")


JOBS = [
    Job("map", (100, 1000, 3000), _map, "GTSAM", _gtsam_map),
    Job("large map", (10_000, 100_000), _map),
    Job("sparsity of R", POSES, _sparsity),
    Job("Graphviz text", POSES, lambda poses: functools.partial(ft.plot.dot, _solved(poses)[0])),
    Job("report", POSES, _report),
    Job("report on a Bayes net", NODES, _net_report),
]
if shutil.which("chromium"):
    JOBS += Job("open the report", POSES, _open), Job("redraw its whole map", POSES, _redraw)
