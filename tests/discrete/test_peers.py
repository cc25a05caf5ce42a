"""Files that pyAgrum and pgmpy write give their posteriors here, and ours give ours there."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import factree as ft
from tests.support.discrete_oracles import marginal, random_table

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

COUNT = 7
SEEDS = range(8)
NAMES = [f"v{variable}" for variable in range(COUNT)]


def random_factors(seed, is_net):
    """Sizes, factors and their product. No order of variables follows from another."""
    rng = np.random.default_rng(seed)
    sizes = np.sort(rng.integers(2, 5, COUNT))
    order = rng.permutation(COUNT)
    factors = []
    for place, child in enumerate(order.tolist()):
        scope = [*rng.permutation(order[:place])[: rng.integers(1, 4)].tolist(), child]
        table = random_table(sizes[scope], rng, 0) ** 3
        factors.append((scope, table / table.sum(axis=-1, keepdims=True) if is_net else table))
    factors.sort(key=lambda factor: factor[0][-1])
    operands = [part for scope, table in factors for part in (table, scope)]
    return sizes.tolist(), factors, np.einsum(*operands, range(COUNT))


def ours(sizes, factors, is_net):
    if is_net:
        return ft.discrete.BayesNet.from_tables(
            {name: [f"s{k}" for k in range(size)] for name, size in zip(NAMES, sizes, strict=True)},
            {NAMES[scope[-1]]: scope[:-1] for scope, _ in factors},
            {NAMES[scope[-1]]: table for scope, table in factors},
        )
    graph = ft.discrete.FactorGraph()
    for name, size in zip(NAMES, sizes, strict=True):
        graph.add_variable(name, size)
    for scope, table in factors:
        graph.add_factor(scope, table)
    return graph


def assert_read_as(path, joint, tolerance):
    model = ft.discrete.read(path)
    found = model.joint(range(COUNT) if path.suffix == ".uai" else NAMES)
    assert_allclose(found, joint / joint.sum(), atol=tolerance)


@pytest.fixture
def gum():
    return pytest.importorskip("pyagrum")


@pytest.mark.parametrize("suffix", ["bif", "bifxml", "net", "uai", "xdsl"])
def test_nets_that_agrum_wrote(gum, suffix, tmp_path):
    for seed in SEEDS:
        (sizes, factors, joint) = random_factors(seed, True)
        net = gum.BayesNet()
        for name, size in zip(NAMES, sizes, strict=True):
            net.add(gum.RangeVariable(name, name, 0, size - 1))
        for scope, table in factors:
            for parent in reversed(scope[:-1]):
                net.addArc(parent, scope[-1])
            net.cpt(scope[-1]).fillWith(table.ravel().tolist())
        gum.saveBN(net, str(path := tmp_path / f"n.{suffix}"))
        assert_read_as(path, joint, 2e-6)


def test_random_fields_that_agrum_wrote(gum, tmp_path):
    for seed in SEEDS:
        (sizes, factors, joint) = random_factors(seed, False)
        field = gum.MarkovRandomField()
        for name, size in zip(NAMES, sizes, strict=True):
            field.add(gum.RangeVariable(name, name, 0, size - 1))
        for scope, table in factors:
            field.addFactor([NAMES[v] for v in reversed(scope)]).fillWith(table.ravel().tolist())
        gum.saveMRF(field, str(path := tmp_path / "n.uai"))
        assert_read_as(path, joint, 1e-5)


@pytest.mark.parametrize(("name", "is_net"), [("n.bif", True), ("n.uai", True), ("n.uai", False)])
def test_agrum_reads_ours(gum, name, is_net, tmp_path):
    for seed in SEEDS:
        sizes, factors, joint = random_factors(seed, is_net)
        ft.discrete.write(path := tmp_path / name, ours(sizes, factors, is_net), dialect="agrum")
        assert_read_as(path, joint, 1e-14)
        if is_net:
            engine = gum.LazyPropagation(gum.loadBN(str(path)))
        else:
            engine = gum.ShaferShenoyMRFInference(gum.loadMRF(str(path)))
        for v in range(COUNT):
            assert_allclose(engine.posterior(v).toarray(), marginal(joint, [v]), atol=1e-6)


@pytest.fixture
def pgmpy():
    """It is in no extra, since it is large."""
    for module in ("readwrite", "models", "factors.discrete", "inference"):
        pytest.importorskip(f"pgmpy.{module}")
    return pytest.importorskip("pgmpy")


@pytest.mark.parametrize(
    ("writer", "suffix"),
    [("BIF", "bif"), ("XMLBIF", "xml"), ("NET", "net"), ("UAI", "uai"), ("XDSL", "xdsl")],
)
def test_nets_that_pgmpy_wrote(pgmpy, writer, suffix, tmp_path):
    for seed in SEEDS:
        (sizes, factors, joint) = random_factors(seed, True)
        net = pgmpy.models.DiscreteBayesianNetwork()
        net.add_nodes_from(NAMES)
        states = {
            name: [f"({k}, {k + 1}]" if seed % 2 else f"level {k}" for k in range(size)]
            for name, size in zip(NAMES, sizes, strict=True)
        }
        for scope, table in factors:
            *parents, child = (NAMES[v] for v in scope)
            net.add_edges_from((parent, child) for parent in parents)
            columns = table.reshape(-1, table.shape[-1]).T
            own = {name: states[name] for name in (child, *parents)}
            make = pgmpy.factors.discrete.TabularCPD
            net.add_cpds(make(child, len(columns), columns, parents, table.shape[:-1], own))
        getattr(pgmpy.readwrite, f"{writer}Writer")(net).write(path := tmp_path / f"n.{suffix}")
        assert_read_as(path, joint, 1e-7)


def test_random_fields_that_pgmpy_wrote(pgmpy, tmp_path):
    for seed in SEEDS:
        (_, factors, joint) = random_factors(seed, False)
        field = pgmpy.models.DiscreteMarkovNetwork()
        field.add_nodes_from(NAMES)
        for scope, table in factors:
            names = [NAMES[v] for v in scope]
            field.add_factors(pgmpy.factors.discrete.DiscreteFactor(names, table.shape, table))
        pgmpy.readwrite.UAIWriter(field).write(path := tmp_path / "n.uai")
        assert_read_as(path, joint, 1e-14)


@pytest.mark.parametrize(("reader", "is_net"), [("BIF", True), ("UAI", True), ("UAI", False)])
def test_pgmpy_reads_ours(pgmpy, reader, is_net, tmp_path):
    for seed in SEEDS[:3]:
        (sizes, factors, joint) = random_factors(seed, is_net)
        path = tmp_path / f"n.{reader}"
        ft.discrete.write(path, ours(sizes, factors, is_net), dialect="pgmpy")
        theirs = getattr(pgmpy.readwrite, f"{reader}Reader")(str(path)).get_model()
        engine = pgmpy.inference.VariableElimination(theirs)
        for v in range(COUNT):
            name = NAMES[v] if reader == "BIF" else f"var_{v}"
            found = engine.query([name], show_progress=False).values
            assert_allclose(found / found.sum(), marginal(joint, [v]), atol=1e-12)
