"""The report on a continuous graph: its map, convergence, diagnosis and worst factors."""

import base64
import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from factree.batch.measurements import measurements
from factree.batch.solution import Solution
from factree.batch.verdict import NOT_UNIQUE
from factree.certificate.certify import quick_certificate
from factree.core.file_source import FileSource
from factree.core.graph import Graph, counts
from factree.core.problem import Problem
from factree.core.table import HAS_VALUE
from factree.errors import FactreeError, InvalidValueError
from factree.inspection import ordered_blocks
from factree.io.colmap import reader as colmap
from factree.marginals import diagnosis
from factree.markup import Html, joined, printable, tag
from factree.nonlinear.chi_square import FAILED_CHECK, ChiSquare, Misfit, worst_factors
from factree.plot import charts, page, style
from factree.plot.cloud import Cloud
from factree.plot.layers import layers_of, lines_of, start_layers
from factree.plot.places import Places, poses_of
from factree.plot.subject import Subject
from factree.runtime import host
from factree.runtime.arrays import NONE, Floats
from factree.symbolic.orderings import cost_of

_MOST_LISTED = 20
_SWITCH = '<input type="checkbox" autocomplete="off" data-layer="{}"{}>'
_MOST_OPERATIONS = 3e10  # the diagnosis is a QR factorisation of the whole graph


class MapView:
    """The numbers that `assets/map.js` draws, and the marks that buttons bring into view."""

    def __init__(self, subject: Subject, start: Problem | None, cloud: Cloud | None) -> None:
        self.subject = subject
        self.places = Places.of(subject.problem)
        self.start = start and Places.of(start)
        self.layers = layers_of(subject, self.places)
        if start is not None:
            self.layers[:0] = start_layers(self.layers)
        self.cloud = cloud
        if cloud is not None:
            if not self.layers:
                raise InvalidValueError("A cloud is drawn on the map, and this graph has none.")
            self.layers.insert(0, cloud.layer())
        self._marks: list[Any] = []

    def button(self, pairs: Any) -> Html:
        pairs = pairs[self.places.is_placed[pairs].all(axis=1)]
        if not len(pairs):
            return Html()
        self._marks.append(pairs.astype(np.uint32))
        return tag("button", "show", data_mark=len(self._marks) - 1)

    def section(self) -> Html:
        if not self.layers:
            return Html()
        switches = [
            tag(
                "label",
                Html(_SWITCH.format(number, "" if layer.kind == "start" else " checked")),
                tag("i", style=f"background:{layer.colour}"),
                layer.label,
            )
            for number, layer in enumerate(self.layers)
        ]
        hint = "Drag to pan."
        if self.places.dimensions == 3:
            switches.append(tag("button", "From above", id="above"))
            hint = "Drag to turn, and shift-drag or use two fingers to pan."
        hint += f" {page.ZOOM_HINT} Point at a variable, or tap it, for its name."
        return page.section("Map", page.viewer(tag("canvas"), switches[::-1], hint))

    def _directions(self) -> Any:
        """For each variable, the direction in which it looks if it is a camera, or else zeros."""
        places = self.places
        cameras = [family for family, role in places.roles.items() if role == "camera"]
        directions = np.zeros((len(places.xyz) if cameras else 0, 3), np.float32)
        for family in cameras:
            is_placed = places.is_placed[family.variables]
            poses = poses_of(family, family.rows_in(self.subject.problem.values)[is_placed])
            directions[family.variables][is_placed] = poses.rotation @ np.array([0.0, 0.0, 1.0])
        return directions

    def _image_names(self, source: FileSource | None) -> list[tuple[int, str]]:
        """By variable. The pose of a rig has an image from each of its cameras."""
        family = self.subject.problem.families.get(colmap.POSE.name)
        if not isinstance(source, colmap.Source) or family is None:
            return []
        names = defaultdict(list)
        for pose_id, image in zip(source.pose_ids, source.model.images, strict=True):
            names[pose_id].append(printable(image.name.decode(errors="surrogateescape")))
        ids = enumerate(family.table.ids[: family.count].tolist(), family.variables.start)
        return [(variable, "\n".join(names[own])) for variable, own in ids if own in names]

    def data(self, source: FileSource | None) -> dict[str, Any]:
        places = self.places
        problem = self.subject.problem
        if not self.layers:
            return {}
        bounds = places.bounds()
        origin = bounds.mean(axis=0)  # so that single precision serves for UTM coordinates too
        families = problem.families.values()

        def shifted(xyz: Floats) -> Any:
            return (xyz - origin).clip(-1e30, 1e30).astype(np.float32)

        axes, sign = places.axes(problem.values)
        return {
            "origin": origin.tolist(),
            "extent": np.ptp(bounds, axis=0).tolist(),
            "dimensions": places.dimensions,
            "axes": axes,
            "upSign": sign,
            "xyz": shifted(places.xyz),
            "startXyz": shifted(self.start.xyz) if self.start else "",
            "cloudXyz": shifted(self.cloud.xyz) if self.cloud else "",
            "ids": np.concatenate([f.table.ids[: f.count] for f in families]),
            "families": [[f.table.family.name, f.variables.stop] for f in families],
            "layers": [
                {
                    "kind": layer.kind,
                    "colour": layer.colour,
                    "opacity": layer.opacity,
                    "pairs": layer.pairs.astype(np.uint32),
                }
                for layer in self.layers
            ],
            "directions": self._directions(),
            "imageNames": self._image_names(source),
            "marks": self._marks,
        }


def chart(draw: Callable[..., object], shown: object) -> Html:
    figure = style.new_figure(5.6, 3.4, shown=False)
    text = io.BytesIO()
    from matplotlib import rc_context

    # The browser sets the text, and has glyphs that Matplotlib's font lacks.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "factree"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(shown, ax=figure.add_subplot())
        figure.savefig(text, format="svg", metadata={"Date": None})
    source = base64.b64encode(text.getvalue()).decode()
    return Html(f'<img alt="{draw.__name__}" src="data:image/svg+xml;base64,{source}">')


def _facts(graph: Graph, solution: Solution | None) -> Iterator[tuple[str, str]]:
    variables, factors = counts(graph)
    listed = (f"{n:,} {name} ({graph.variables[name].space})" for name, n in variables.items())
    yield "variables", ", ".join(listed) or "none"
    yield "factors", ", ".join(f"{n:,} {name}" for name, n in factors.items()) or "none"
    yield from (("note", note) for note in graph.notes)
    if solution is not None:
        yield "cost", f"{solution.initial_cost:,.7g} \N{RIGHTWARDS ARROW} {solution.cost:,.7g}"
        seconds = sum(solution.times.values())
        yield "solver", f"{solution.linear_solver}, in {seconds:.3g} s"
        if solution.robust:
            yield "rejected", f"{sum(map(len, solution.rejected)):,} factors, by {solution.robust}"
        if count := sum(map(len, solution.uncorroborated)):
            yield "uncorroborated", f"{count:,} kept closures, which factree solve --robust lists"


def _unset(problem: Problem) -> Any:
    return (problem.flags & HAS_VALUE == 0) & (problem.structure.numbers != NONE)


class _Examination(NamedTuple):
    findings: list[diagnosis.Finding]
    fit: ChiSquare | None = None
    advice: str = ""
    obstacle: str = ""  # why there is no examination

    @classmethod
    def of(cls, problem: Problem, solution: Solution | None) -> "_Examination":
        if (unset := _unset(problem)).any():
            return cls([], obstacle=f"{problem.name_variables(unset)} has no value.")
        if not problem.batches:
            return cls([], obstacle="There are no factors.")
        try:
            if cost_of(*ordered_blocks(problem, "auto")).operations > _MOST_OPERATIONS:
                obstacle = "This graph takes too long to examine here. Run factree inspect."
                return cls([], obstacle=obstacle)
            findings = diagnosis.diagnose(problem, problem.values, host.thread_count())
            if solution is None:
                return cls(findings)
            fit = solution.chi_square()
            return cls(findings, fit, solution.advice_on(fit) if solution.converged else "")
        except FactreeError as error:
            return cls([], obstacle=f"It cannot be made: {error}")


def _diagnosis(problem: Problem, examination: _Examination, view: MapView) -> Iterator[Html]:
    findings, fit, advice, obstacle = examination
    if obstacle:
        yield tag("p", obstacle)
        return
    rows = []
    for found in findings[:_MOST_LISTED]:
        button = view.button(problem.select(found.variables)[:, np.newaxis].repeat(2, axis=1))
        rows.append((tag("b", found.cause), str(found), button))
    yield page.table((), rows) if rows else tag("p", "Every variable is determined.")
    if more := len(findings) - len(rows):
        yield tag("p", f"ft.diagnose lists {more:,} more.")
    if fit is not None:
        yield tag(
            "p",
            f"Chi-square is {fit.statistic:,.6g} on {fit.degrees_of_freedom:,} ",
            "degrees of freedom, ",
            tag("b", fit.verdict),
            _sentence(advice and f": {advice}"),
        )


def _optimality(graph: Graph, solution: Solution) -> Html:
    try:
        proof = quick_certificate(graph, solution)
    except FactreeError as error:  # such as a graph that has grown since the solve
        return page.section("Optimality", tag("p", f"It cannot be tested: {error}"))
    if proof is None:
        return Html()
    return page.section("Optimality", tag("p", f"Under the chordal objective, {proof.verdict}."))


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def _banner(solution: Solution, examination: _Examination) -> Html:
    """The headline: any fault that was found, or the solve's own reason if none was sought."""
    after = f"after {solution.iterations} iterations"
    if not solution.converged:
        return page.banner(_sentence(f"Did not converge {after}: {solution.reason}"), False)
    reason, _, misfit = solution.reason.partition(f"; {FAILED_CHECK}: ")
    reason, is_not_unique, _ = reason.partition(f"; {NOT_UNIQUE}")
    findings, fit, advice, _ = examination
    if fit is not None and fit.verdict == "too large":
        misfit = advice
    failures = [f"{FAILED_CHECK.capitalize()}: {misfit}"] * bool(misfit)
    if findings:
        failures.append(f"The optimum is not unique: {findings[0].description}")
    elif is_not_unique and fit is None:
        failures.append("The optimum is not unique")
    lines = [*failures, f"Converged {after}: {reason}"]
    if is_overstated := fit is not None and fit.verdict == "too small":
        lines.append(f"The residuals are too small for the chi-square check: {advice}")
    return page.banner("\n".join(map(_sentence, lines)), not failures, has_caveat=is_overstated)


def _misfits(misfits: list[Misfit], view: MapView) -> Html:
    rows = [
        (
            f"{square:,.5g}",
            batch.describe(row),
            view.button(lines_of([batch.take(np.array([row]))], view.places.is_placed)),
        )
        for square, batch, row in misfits
    ]
    return page.table(("chi-square", "factor", ""), rows, class_="ranked")


def graph_page(
    title: str, graph: Graph, result: Solution | FactreeError, cloud: Cloud | None
) -> str:
    """After an error, the page is about the graph's own values."""
    solution = result if isinstance(result, Solution) else None
    subject = Subject.of(solution or graph).decided()
    problem = subject.problem
    view = MapView(subject, replace(problem, values=solution.guess) if solution else None, cloud)
    examination = _Examination.of(problem, solution)
    if solution is None:
        body = [page.banner(f"The solve failed: {result}", False)]
    else:
        body = [_banner(solution, examination)]
    body += page.table((), _facts(graph, solution), class_="facts"), view.section()
    if solution is not None:
        pictures = (chart(draw, solution) for draw in (charts.convergence, charts.residuals))
        body.append(page.section("Convergence and residuals", tag("div", *pictures, id="charts")))

    if problem.batches:
        body.append(page.section("Diagnosis", joined(_diagnosis(problem, examination, view))))
    if solution is not None and not examination.obstacle:
        body.append(_optimality(graph, solution))
    if problem.batches and not _unset(problem).any():
        judged = measurements(solution.problem, solution.values)[0] if solution else problem
        worst = worst_factors(judged.batches, problem.values, _MOST_LISTED)
        body.append(page.section("Worst factors", _misfits(worst, view)))
    if count := sum(batch.count for batch in subject.rejected):
        worst = worst_factors(subject.rejected, problem.values, _MOST_LISTED)
        summary = tag("p", f"The worst {len(worst)} of {count:,}." if len(worst) < count else "")
        body.append(page.section("Rejected factors", summary, _misfits(worst, view)))
    return page.page(title, body, "map.js" if view.layers else None, view.data(graph.source))
