import itertools
import math

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import factree as ft
from factree.discrete import BayesNet, FactorGraph
from tests.support.discrete_oracles import marginal, random_evidence, random_net, sprinkler


def test_structure_matches_networkx():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        net, _ = random_net(rng)
        dag = nx.DiGraph({name: net.children(name) for name in net.variables})
        names = rng.permutation(net.variables).tolist()
        (i, j) = rng.integers(1, 3, 2)
        a = names[:i]
        b = names[i : i + j]
        given = names[i + j :][: rng.integers(4)]
        separated = nx.is_d_separator(dag, set(a), set(b), set(given))
        assert net.d_separated(a, b, given) == separated
        assert any(path.active for path in net.paths(a, b, given)) != separated
        listed = [list(path.variables) for path in net.paths(a[0], b[0])]
        assert sorted(listed) == sorted(nx.all_simple_paths(dag.to_undirected(), a[0], b[0]))
        for name, neighbours in net.moral_graph().items():
            assert (
                set(neighbours) == set(net.markov_blanket(name)) == set(nx.moral_graph(dag)[name])
            )


def test_paths_say_what_blocks_them():
    assert list(map(str, sprinkler().paths("sprinkler", "rain", ["cloudy", "wet"]))) == [
        "sprinkler -> wet <- rain: active",
        "sprinkler <- cloudy -> rain: blocked by cloudy (observed)",
    ]
    assert [path.blocked_by for path in sprinkler().paths("sprinkler", "rain")] == [None, "wet"]


def test_a_path_along_a_long_chain():
    net = BayesNet()
    net.add("x0", 1, [1])
    for step in range(1, 3000):
        net.add(f"x{step}", 1, [[1]], f"x{step - 1}")
        net.add(f"y{step}", 1, [[1]], f"x{step}")
    (path,) = net.paths("x0", "y2999", given="x7")
    assert (len(path.variables), path.blocked_by) == (3001, "x7")
    assert net.d_separated("x0", "y2999", given="x7")


def test_too_many_paths_are_refused():
    net = BayesNet()
    for child in range(60):
        net.add_noisy_or(f"v{child}", 2, dict.fromkeys(net.variables[-3:], 0.5))
    with pytest.raises(ft.LimitError, match="over 1,000 paths"):
        net.paths("v0", "v59")


def test_the_sprinkler_net():
    net = sprinkler()
    assert (net.parameter_count, net.joint_parameter_count) == (9, 15)
    assert_allclose(net.table("wet")[..., 1], [[0, 0.9], [0.9, 0.99]])
    net.add_noisy_or("alarm", 2, {"wet": [0.2, 0.5]}, leak=0.1)
    assert_allclose(net.table("alarm")[:, 0], [0.72, 0.45])


def test_a_factor_graph_absorbs_the_evidence():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        net, joint = random_net(rng, zeros=0)
        evidence, joint = random_evidence(rng, joint)
        posterior = net.to_factor_graph(evidence).infer()
        assert posterior.log_evidence == pytest.approx(math.log(joint.sum()), abs=1e-12)
        for v, name in enumerate(net.variables):
            if isinstance(evidence.get(name), str):
                assert name not in posterior.marginals
            else:
                assert_allclose(posterior.marginals[name], marginal(joint, [v]))


def test_tables_come_in_any_order_and_are_copied():
    net = sprinkler()
    for names in itertools.permutations(net.variables):
        parts = [
            {name: part(name) for name in names} for part in (net.states, net.parents, net.table)
        ]
        other = BayesNet.from_tables(*parts)
        parts[2]["rain"][:] = 0
        assert_allclose(other.joint(net.variables), net.joint(net.variables))
        assert other.sample(4000, seed=0)["wet"].mean() == pytest.approx(0.6471, abs=0.03)


def test_a_cycle_is_named():
    parents = {"tail": ["a"], "a": ["c"], "b": ["a"], "c": ["b"]}
    with pytest.raises(ft.CycleError, match="a -> b -> c -> a"):
        BayesNet.from_tables(dict.fromkeys(parents, 2), parents, dict.fromkeys(parents, np.eye(2)))


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda n: n.infer({"Rian": "yes"}), ft.UnknownVariableError, "Did you mean 'rain'"),
        (lambda n: n.infer({"rain": "YES"}), ft.UnknownStateError, "Did you mean 'yes'"),
        (lambda n: n.infer({"rain": 2}), ft.UnknownStateError, "states are no, yes"),
        (lambda n: n.infer({"rain": True}), ft.UnknownStateError, "no state True"),
        (lambda n: n.infer({"rain": 0, 2: 1}), ft.InvalidValueError, "'rain' twice"),
        (lambda n: n.infer({"rain": [1, 2, 3]}), ft.ShapeError, "likelihood"),
        (lambda n: n.infer({"rain": [1, np.nan]}), ft.InvalidValueError, r"nan at \[1\]"),
        (lambda n: n.infer({"rain": [0, 0]}), ft.ImpossibleEvidenceError, "rain="),
        (
            lambda n: n.infer({"rain": 0, "sprinkler": 0, "wet": 1}),
            ft.ImpossibleEvidenceError,
            "wet=1",
        ),
        (lambda n: n.infer(["rain"]), ft.VariableTypeError, "maps variables"),
        (lambda n: n.infer(memory_limit=math.nan), ft.InvalidValueError, "memory_limit"),
        (lambda n: n.infer().marginals["wett"], ft.UnknownVariableError, "'wet'"),
        (lambda n: n.joint(["wet", "wet"]), ft.InvalidValueError, "twice"),
        (lambda n: n.sample(10**12), ft.LimitError, "memory"),
        (lambda n: n.propagate(damping=1), ft.InvalidValueError, "damping"),
        (lambda n: n.propagate(schedule="flood"), ft.InvalidValueError, "'parallel'"),
        (lambda n: n.d_separated("wet", "rain", "wet"), ft.InvalidValueError, "'wet'"),
        (lambda n: n.add("wet", 1, [1]), ft.InvalidValueError, "already"),
        (lambda n: n.add("x", ["a", "a"], [1, 0]), ft.InvalidValueError, "'a' twice"),
        (lambda n: n.add("x", "ab", [1, 0]), ft.VariableTypeError, "list of strings"),
        (lambda n: n.add("x", 2, [1, 0], "wet"), ft.ShapeError, r"\(2, 2\)"),
        (lambda n: n.add("x", 2, [2, -1]), ft.InvalidValueError, "-1.0"),
        (
            lambda n: n.add("x", 2, [[1, 0], [1, 1]], "wet"),
            ft.InvalidValueError,
            r"wet=yes\) sums to 2",
        ),
        (lambda n: n.add_noisy_or("x", 2, {"wet": 1.5}), ft.InvalidValueError, "from 0 to 1"),
    ],
)
def test_misuse_of_a_net_is_named_and_changes_nothing(misuse, error, words):
    net = sprinkler()
    with pytest.raises(error, match=words):
        misuse(net)
    assert net.infer().marginals.keys() == set(sprinkler().variables)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda g: g.add_factors([[0, 1], [1, 1]], np.eye(2)), ft.InvalidValueError, "twice"),
        (lambda g: g.add_factors([[0, 1], [1, 2, 0]], np.eye(2)), ft.ShapeError, "do not match"),
        (lambda g: g.add_factors([[0, 3]], [1, 1]), ft.ShapeError, "'y' has another"),
        (lambda g: g.add_factors([np.array([0, -1])], [1, 1]), ft.UnknownVariableError, "-1"),
        (lambda g: g.add_factors(["x"], np.ones((2, 2))), ft.ShapeError, r"\(3, 2\)"),
        (lambda g: g.add_factor([0, "y"], np.ones((3, 2))), ft.ShapeError, r"\(2, 3\)"),
        (lambda g: g.add_parity([0, "y"]), ft.ShapeError, "'y' has 3"),
        (lambda g: g.add_variables("z", (10**6, 10**6)), ft.LimitError, "too many"),
        (lambda g: g.add_variable("z", 10**12), ft.LimitError, "states"),
        (lambda g: g.add_variable("x[1]"), ft.InvalidValueError, "already"),
        (lambda g: g.infer({"y": 1}), ft.UnknownStateError, "name or the position"),
    ],
)
def test_misuse_of_a_graph_is_named_and_changes_nothing(misuse, error, words):
    graph = FactorGraph()
    graph.add_variables("x", 3)
    graph.add_variable("y", ["1", "2", "3"])
    with pytest.raises(error, match=words):
        misuse(graph)
    assert (len(graph.variables), graph.factor_count) == (4, 0)


def _with_family():
    graph = FactorGraph()
    graph.add_factors([graph.add_variables("w", 2)], [0.5, 0.5])
    return graph


MASKABLE = {
    "likelihood": lambda a: _with_family().infer({"w[0]": a[1]}),
    "likelihoods": lambda a: _with_family().infer({"w": a}),
    "list of likelihoods": lambda a: _with_family().infer({"w": list(a)}),
    "states": lambda a: _with_family().infer({"w": (a[1] > 1).astype(int)}),
    "table": lambda a: _with_family().add_factor(["w[0]", "w[1]"], a),
    "tables": lambda a: _with_family().add_factors([[0, 1]], list(a)),
    "variables": lambda a: _with_family().add_factors([(a[1] > 1).astype(int)], [1, 2]),
    "parities": lambda a: _with_family().add_parity([[0], [1]], a[1] > 1),
    "conditional": lambda a: BayesNet().add("a", 2, a[1]),
}


@pytest.mark.parametrize("use", MASKABLE.values(), ids=MASKABLE)
def test_masked_entries_are_refused(use):
    numbers = np.ma.array([[0.2, 0.8], [0.4, 0.6]], mask=False)
    use(numbers)
    numbers[1, 0] = np.ma.masked
    with pytest.raises(ft.InvalidValueError, match=r"masked entry at index (1, )?0"):
        use(numbers)
