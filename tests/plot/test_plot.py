"""What the figures hold, read back from Matplotlib's lines and Graphviz's own output."""

import io
import itertools
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import chi2

import factree as ft
from factree.symbolic.orderings import available_methods
from tests.cli.test_command import EXAMPLE, run

Figure = pytest.importorskip("matplotlib.figure").Figure
rc_context = pytest.importorskip("matplotlib").rc_context

ODD_NAMES = ["</script><b>", "$x$", "_$\\frac$", 'a"b\\', "&amp;\\N", "{a|<b>}"]
UNIT = ft.Noise.sigma(1.0)
x = ft.Variables("x", ft.SE2)
tree = ft.Variables("tree", ft.Vec2)
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not on PATH")


def axes(projection=None):
    return Figure().add_subplot(projection=projection)


def drawn(ax, label):
    (line,) = [line for line in ax.lines if line.get_label().startswith(label)]
    points = np.column_stack(line.get_data_3d() if hasattr(ax, "zaxis") else line.get_data())
    return points[~np.isnan(points[:, 0])]


def rendered_text(ax):
    with rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(stream := io.BytesIO(), format="svg")
    return svg_text(stream.getvalue())


def svg_text(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def graphviz(text, format):
    return subprocess.check_output(["dot", f"-T{format}"], input=text.encode())


def square():
    """Ids come in no order and have gaps. There is a loop closure, a false one and a tree."""
    ids = np.array([0, 10, 20, 30])
    graph = ft.Graph()
    noise = ft.Noise.sigma([0.1, 0.3, 0.05])
    corners = np.array([[0, 0, 0], [2, 0, 1], [2, 2, 2], [0, 2, 3]]) * [1, 1, np.pi / 2]
    graph.set(x[ids[[2, 0, 3, 1]]], (corners * 1.1)[[2, 0, 3, 1]])
    graph.fix(x[0])
    graph.add(ft.between(x[ids], x[np.roll(ids, -1)], [2, 0, np.pi / 2], noise=noise))
    graph.add(ft.bearing_range(x[10], tree[7], 0.5, 3.0, noise=ft.Noise.sigma([0.01, 0.2])))
    false = graph.add(ft.between(x[0], x[20], [0, 0, 0], noise=ft.Noise.sigma(1e6)))
    return graph, corners[:, :2], false


def test_a_map_has_each_variable_and_factor_in_its_place():
    graph, corners, false = square()
    solution = ft.solve(graph)
    ax = ft.plot.map(graph, solution, ax=axes(), rejected=false)
    assert np.allclose(drawn(ax, "x (4)"), corners)
    assert np.allclose(drawn(ax, "start"), 1.1 * corners)
    assert np.allclose(drawn(ax, "loop closures (1)"), corners[[3, 0]])
    assert np.allclose(drawn(ax, "rejected (1)"), corners[[0, 2]])
    assert np.allclose(drawn(ax, "tree (1)"), solution[tree[7]])
    assert len(drawn(ft.plot.map(graph, ax=axes(), variables=x[[0, 10]]), "x (2)")) == 2
    graph.remove(false)
    assert len(drawn(ft.plot.map(graph, ax=axes(), rejected=[false]), "rejected (1)")) == 2


@pytest.mark.parametrize("form", ["null", "switch", "hypotheses"])
def test_mixtures_and_switches_are_drawn_as_they_were_decided(form):
    graph, corners, false = square()
    graph.remove(false)
    noise = ft.Noise.sigma(0.05)
    s = ft.Variables("s", ft.Scalar)
    wrong = ft.between(x[10], x[30], [9, 9, 0], noise=noise)
    if form == "switch":
        graph.add(ft.switchable(wrong, s[0]))
        graph.add(ft.prior(s[0], 1.0, noise=UNIT))
    elif form == "null":
        graph.add(ft.max_mixture(wrong, null_weight=0.01))
    else:
        graph.add(ft.max_mixture(wrong, ft.between(x[0], x[20], [2, 2, np.pi], noise=noise)))
    assert "rejected (1)" not in ft.plot.map(graph, ax=axes()).get_legend_handles_labels()[1]
    ax = ft.plot.map(ft.solve(graph), ax=axes())
    if form == "hypotheses":
        assert np.allclose(drawn(ax, "loop closures (2)"), corners[[3, 0, 2]], atol=0.01)
    else:
        assert np.allclose(drawn(ax, "rejected (1)"), corners[[1, 3]], atol=0.01)


@pytest.mark.parametrize("size", [2, 3])
def test_ellipses_are_level_sets_of_the_worlds_covariance(size):
    graph, _ = ft.simulate_pose_graph(30, dimensions=size)
    solution = ft.solve(graph)
    last = graph.keys("pose")[-1]
    ax = axes("3d" if size == 3 else None)
    ft.plot.map(solution, ax=ax, covariances=last, confidence=0.9)
    offsets = drawn(ax, "90% regions") - solution[last].translation
    information = np.linalg.inv(solution.covariance(last, frame="world")[:size, :size])
    assert np.linalg.matrix_rank(offsets) == size
    assert np.allclose(((offsets @ information) * offsets).sum(axis=1), chi2.ppf(0.9, size))


def test_a_bundle_is_framed_without_its_stray_points():
    graph, cameras, points = ft.simulate_bundle(8, 200)
    graph.set(graph.keys("camera"), cameras)
    graph.set(graph.keys("point"), np.vstack([points[:-1], [1e7, 1e7, 1e7]]))
    ax = ft.plot.map(graph, ax=axes("3d"))
    centres = -(ft.SO3.exp(cameras[:, :3]).inverse() @ cameras[:, 3:6])
    assert np.allclose(np.sort(drawn(ax, "camera (8)")), np.sort(centres))
    assert np.abs(ax.get_w_lims()).max() < 10 * abs(centres).max()


def test_landmarks_stay_on_the_map_when_a_marginal_prior_joins_them_to_two_poses():
    graph = ft.Graph()
    mark = ft.Variables("mark", ft.Vec2)
    graph.add(ft.prior(x[0], ft.SE2.identity(), noise=UNIT))
    graph.add(ft.between(x[0:2], x[1:3], ft.SE2.from_xytheta([1, 0, 0]), noise=UNIT))
    graph.add(ft.bearing_range(x[0:3], mark[0:3], np.pi / 2, 2.0, noise=UNIT))
    ax = ft.plot.map(ft.marginalize(graph, x[1]), ax=axes())
    assert np.allclose(drawn(ax, "mark (3)"), [[0, 2], [1, 2], [2, 2]])


def test_velocities_are_not_landmarks_and_a_chain_of_vectors_is_a_path():
    @ft.factor
    def glide(a: ft.SE2, velocity: ft.Vec2, b: ft.SE2):
        return b.translation - a.translation - velocity

    graph = square()[0]
    v = ft.Variables("v", ft.Vec2)
    graph.set(v[0], [50, 50])
    graph.add(glide(x[0], v[0], x[10], noise=UNIT))
    assert "v (1)" not in ft.plot.map(graph, ax=axes()).get_legend_handles_labels()[1]

    smoother = ft.Smoother()
    smoother.set(v[0:3], [0.0, 0.0])
    smoother.fix(v[0])
    smoother.add(ft.between(v[0:2], v[1:3], [1, 2], noise=UNIT))
    smoother.update()
    ax = ft.plot.map(smoother, ax=axes(), covariances=v[2])
    assert np.allclose(drawn(ax, "v (3)"), [[0, 0], [1, 2], [2, 4]])
    assert np.allclose(((drawn(ax, "95%") - [2, 4]) ** 2).sum(axis=1), 2 * chi2.ppf(0.95, 2))


def test_the_charts_show_the_history_and_the_whitened_residuals():
    graph = ft.read(EXAMPLE)
    solution = ft.solve(graph)
    costs = drawn(ft.plot.convergence(solution, ax=axes(), label="mine"), "mine")[:, 1]
    assert (costs[0], costs[-1]) == (solution.initial_cost, solution.cost)
    assert len(costs) == solution.iterations + 1

    some = graph.factors[0][:300]
    density, edges, _ = ft.plot.residuals(solution, some, ax=axes()).patches[0].get_data()
    expected = np.histogram(solution.residuals(some, whitened=True), edges, density=True)[0]
    assert np.allclose(density, expected)


@pytest.mark.parametrize("ordering", ["natural", "amd", available_methods()[-1]])
def test_sparsity_is_that_of_a_dense_factorisation(ordering):
    rng = np.random.default_rng(1)
    graph = ft.Graph()
    variables = [ft.Variables(f"v{k % 3}", ft.Vec(k % 3 + 1))[k] for k in range(30)]
    for a, b in [(k, (k + rng.integers(1, 30)) % 30) for k in [*range(30), 3, 8, 20]]:
        blocks = {variables[k]: rng.normal(size=(6, k % 3 + 1)) for k in (a, b)}
        graph.add(ft.linear_factor(blocks, np.zeros(6), noise=UNIT))
    linear = ft.linearize(graph)
    columns = linear.index[list(linear.eliminate(ordering=ordering).index)]
    information = linear.information()[0].toarray()[np.ix_(columns, columns)]
    root = np.linalg.cholesky(information).T != 0

    ax = ft.plot.sparsity(graph, ordering, ax=axes())
    assert np.array_equal(ax.images[0].get_array(), root * (1 + (information == 0)))
    assert ax.get_title() == f"R: {root.sum():,} entries"
    ax = ft.plot.sparsity(graph, ordering, matrix="information", ax=axes())
    assert np.array_equal(ax.images[0].get_array(), information != 0)
    assert ax.get_title() == f"information: {np.count_nonzero(information):,} entries"


def test_a_large_matrix_is_gathered_into_cells():
    graph = ft.read(EXAMPLE)
    root = ft.linearize(graph).eliminate(ordering="natural").square_root()[0].tocoo()
    expected = np.zeros((300, 300), bool)
    expected[root.row * 300 // root.shape[0], root.col * 300 // root.shape[0]] = True
    figure = ft.plot.orderings(graph, {"as driven": "natural"}, figure=Figure())
    assert np.array_equal(figure.axes[1].images[0].get_array() > 0, expected)


def named_graph():
    graph = ft.Graph()
    for k, name in enumerate(ODD_NAMES):
        graph.add(ft.prior(ft.Variables(name, ft.Vec2)[0], [k, 0], noise=UNIT))
    return graph


def named_net():
    net = ft.discrete.BayesNet()
    net.add(ODD_NAMES[0], ODD_NAMES[:2], [0.25, 0.75])
    for parent, name in itertools.pairwise(ODD_NAMES):
        net.add(name, ODD_NAMES[:2], [[0.5, 0.5], [0.1, 0.9]], parents=[parent])
    return net


def test_names_stay_text_in_matplotlib():
    solution = ft.solve(named_graph())
    texts = [text.strip() for text in rendered_text(ft.plot.map(solution, ax=axes()))]
    assert {f"{name} (1)" for name in ODD_NAMES} <= set(texts)
    assert "$x$" in rendered_text(ft.plot.convergence(solution, ax=axes(), label="$x$"))


@needs_graphviz
def test_names_stay_text_in_graphviz():
    graph = named_graph()
    net = named_net()
    gaussian = ft.linearize(graph).eliminate()
    for item in (graph, ft.linearize(graph), gaussian, gaussian.bayes_tree()):
        shown = svg_text(graphviz(ft.plot.dot(item), "svg"))
        assert sorted(shown) == sorted(f"{name}[0]" for name in ODD_NAMES)
    assert svg_text(graphviz(ft.plot.dot(net.to_factor_graph()), "svg")) == ODD_NAMES
    shown = svg_text(graphviz(ft.plot.dot(net, posterior=net.infer()), "svg"))
    assert shown[:3] == ["</script><b>", "</script><b>: 0.25", "$x$: 0.75"]
    assert shown[::3] == ODD_NAMES
    net.add("&" * 4000 + "\0", 1, [1])
    assert "&" * 4000 + "\\x00" in svg_text(graphviz(ft.plot.dot(net), "svg"))


def parsed(text):
    layout = json.loads(graphviz(text, "json0"))
    nodes = layout["objects"]
    arcs = {(nodes[e["tail"]]["label"], nodes[e["head"]]["label"]): e for e in layout["edges"]}
    return {node["label"]: node for node in nodes}, arcs


@needs_graphviz
def test_active_and_blocked_paths_are_told_apart():
    net = ft.discrete.BayesNet()
    half = [0.5, 0.5]
    net.add("cloudy", 2, half)
    net.add("sprinkler", 2, [half] * 2, ["cloudy"])
    net.add("rain", 2, [half] * 2, ["cloudy"])
    net.add("wet", 2, [[half] * 2] * 2, ["sprinkler", "rain"])
    for given, blocker, active in (([], "wet", "cloudy"), (["cloudy", "wet"], "cloudy", "wet")):
        paths = net.paths("sprinkler", "rain", given)
        nodes, arcs = parsed(ft.plot.dot(net, given=given, paths=paths))
        assert {ends for ends, arc in arcs.items() if "style" not in arc} == {
            ends for ends in arcs if active in ends
        }
        assert len({arc["color"] for arc in arcs.values()}) == 2
        assert [name for name, node in nodes.items() if node.get("penwidth")] == [blocker]
        assert [name for name, node in nodes.items() if node.get("fillcolor")] == given


@needs_graphviz
def test_a_bayes_net_and_its_tree_have_their_arcs():
    order = [tree[7], x[10], x[20], x[30]]
    net = ft.linearize(square()[0]).eliminate(ordering=order)
    chain = {("x[10]", "tree[7]"), ("x[20]", "x[10]"), ("x[30]", "x[20]")}
    assert set(parsed(ft.plot.dot(net))[1]) == chain
    assert set(parsed(ft.plot.dot(net.bayes_tree()))[1]) == {
        ("x[20], x[30]", "x[10] | x[20]"),
        ("x[10] | x[20]", "tree[7] | x[10]"),
    }


def test_notebooks_get_short_tables_in_which_names_stay_text():
    class Reader(HTMLParser):
        def handle_starttag(self, tag, _):
            tags.append(tag)

        def handle_data(self, text):
            texts.append(text)

    graph = named_graph()
    net = named_net()
    for k in range(100):
        net.add(f"v{k}", 50, np.full(50, 0.02))
    posterior = net.infer()
    cliques = ft.linearize(graph).eliminate().bayes_tree()
    for item in (graph, net, posterior, posterior.marginals, net.propagate(), cliques):
        tags = []
        texts = []
        Reader().feed(item._repr_html_())
        assert all(name in "".join(texts) for name in ODD_NAMES)
        assert (tags.count("b"), tags.count("tr") <= 31, len(repr(item)) < 80) == (1, True, True)
    assert (solution := ft.solve(graph)).reason in solution._repr_html_()


def test_wrong_arguments_are_refused_before_anything_is_drawn():
    graph, _, false = square()
    ax = axes()
    scalars = ft.Graph()
    scalars.add(ft.prior(ft.Variables("s", ft.Scalar)[0], 1.0, noise=UNIT))
    for error, words, call in [
        (ft.VariableTypeError, "Expected an ft.Graph", lambda: ft.plot.map("a.g2o", ax=ax)),
        (ft.VariableTypeError, "nothing to map", lambda: ft.plot.map(scalars, ax=ax)),
        (ft.VariableTypeError, "a solution", lambda: ft.plot.map(graph, ax=ax, covariances=True)),
        (ft.InvalidValueError, "confidence", lambda: ft.plot.map(graph, ax=ax, confidence=95)),
        (ft.HandleError, "another graph", lambda: ft.plot.map(scalars, ax=ax, rejected=false)),
        (ft.VariableTypeError, "one Matplotlib Axes", lambda: ft.plot.map(graph, ax=[ax])),
        (ft.VariableTypeError, "ft.Solution", lambda: ft.plot.residuals(graph, ax=ax)),
        (ft.InvalidValueError, "no matrix", lambda: ft.plot.sparsity(ft.Graph(), ax=ax)),
        (ft.VariableTypeError, "discrete", lambda: ft.plot.dot(graph, given=["a"])),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert not ax.lines
    assert len(ft.plot.overview(ft.solve(scalars), figure=Figure()).axes) == 2


def test_the_command_draws_even_a_solve_that_did_not_converge(tmp_path):
    done = run("solve", EXAMPLE, "--plot", tmp_path / "map.PNG", "--max-iterations", 1)
    assert done.returncode == 3
    assert (tmp_path / "map.PNG").read_bytes().startswith(b"\x89PNG")
    done = run("solve", EXAMPLE, "--plot", tmp_path / "map.txt")
    assert (done.returncode, "iteration" in done.stderr, ".png" in done.stderr) == (1, False, True)


def test_without_matplotlib_the_error_names_it_and_graphviz_text_is_made(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ft.MissingPackageError, match="pip install matplotlib"):
        ft.plot.map(square()[0])
    assert ft.plot.dot(square()[0]).count("--") == 12
