"""Saving, loading and pickling."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import factree as ft
from tests.io.test_files import SIMILARITIES, SPATIAL
from tests.support.driving import drive, x
from tests.support.oracles import UNIT

KEPT = Path(__file__).parents[1] / "saved"


class Gain(ft.Manifold):
    size = dim = 1

    def retract(self, delta):
        return Gain(self.params * np.exp(delta))


class Gentle(ft.Loss):
    @staticmethod
    def rho(square, scale):
        return 2 * scale * (np.sqrt(scale * scale + square) - scale)


@ft.factor
def odometer(a: ft.SE2, b: ft.SE2, gain: Gain, reading: ft.Scalar):
    return gain.params[0] * np.linalg.norm(b.translation - a.translation) - reading


OWN = [odometer, Gentle]


def varied_graph():
    graph = ft.marginalize(drive(ft.Smoother(), 0, 12).graph(), x[5])
    gain = ft.Variables("gain é", Gain)[2**63]
    mark = ft.Variables("mark", ft.Vec2)
    graph.set(gain, Gain([1.0]))
    handle = graph.add(
        odometer(x[0:4], x[1:5], gain, [1.1, 9, 1.2, 1.0], noise=UNIT, loss=Gentle(2))
    )
    graph.remove(handle[1])
    graph.add(
        ft.bearing_range(x[3], mark[0], 0.5, 2.0, noise=ft.Noise.information([[2, 1], [1, 2]]))
    )
    graph.fix(x[2], components=[2])
    graph.fix(x[0])
    return graph


@pytest.fixture(params=["file", "pickle"])
def restore(request, tmp_path):
    def through_file(item):
        ft.save(tmp_path / "item.ft", item)
        return ft.load(tmp_path / "item.ft", factors=OWN)

    return (
        through_file if request.param == "file" else lambda item: pickle.loads(pickle.dumps(item))
    )


def test_a_graph_and_its_solution_come_back_whole(restore):
    graph = varied_graph()
    solution = ft.solve(graph)
    covariance = solution.covariance(x[7])
    assert np.array_equal(ft.solve(restore(graph)).values, solution.values)
    again = restore(solution)
    assert (again.cost, again.reason, again.history, again.initial_cost) == (
        solution.cost,
        solution.reason,
        solution.history,
        solution.initial_cost,
    )
    assert np.array_equal(again.covariance(x[7]), covariance)
    assert np.array_equal(again.residuals(again.factors[-2]), solution.residuals(graph.factors[-2]))


@pytest.mark.parametrize("text", [SPATIAL, SIMILARITIES], ids=["3d", "sim3"])
def test_a_graph_from_a_file_is_still_written_without_loss(restore, text, tmp_path):
    (tmp_path / "a.g2o").write_text(text)
    graph = ft.read(tmp_path / "a.g2o")
    ft.write(tmp_path / "a.g2o", graph)
    ft.write(tmp_path / "b.g2o", restore(graph))
    assert (tmp_path / "a.g2o").read_text() == (tmp_path / "b.g2o").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lag_steps": 7},
        {"lag_steps": 7, "linear_solver": "qr"},
        {"method": "dog-leg", "max_iterations": 3},
    ],
)
@pytest.mark.parametrize("saved_at", [0, 200])
def test_a_restored_smoother_continues_bit_for_bit(restore, options, saved_at):
    smoother = drive(ft.Smoother(**options), 0, saved_at)
    handle = smoother.add(ft.prior(x[199], smoother[x[198]], noise=UNIT)) if saved_at else None
    smoother.update()
    twins = smoother, restore(smoother)
    for each in twins:
        each.remove(handle) if handle else None
        drive(each, saved_at, saved_at + 40)
    first, second = (each[each.keys(x)].params for each in twins)
    assert np.array_equal(first, second)
    assert twins[0].cost == twins[1].cost


def test_changes_that_wait_are_not_dropped_silently(restore):
    smoother = ft.Smoother()
    smoother.set(x[0], [0, 0, 0])
    with pytest.raises(ft.InvalidValueError, match="update"):
        restore(smoother)


def test_a_missing_or_changed_factor_is_named(tmp_path):
    ft.save(tmp_path / "graph.ft", varied_graph())
    with pytest.raises(ft.FormatError, match=r"'odometer'.*factors="):
        ft.load(tmp_path / "graph.ft", factors=[Gain])
    changed = ft.factor(lambda a, b, gain, reading: 1.001 * odometer.function(a, b, gain, reading))
    changed.__name__ = "odometer"
    with pytest.raises(ft.FormatError, match="not the one that was saved"):
        ft.load(tmp_path / "graph.ft", factors=[changed, Gain, Gentle])


def test_damaged_files_are_refused_or_harmless(tmp_path):
    path = tmp_path / "item.npz"
    rng = np.random.default_rng(0)
    outcomes = set()
    ft.save(path, drive(ft.Smoother(lag_steps=7), 0, 20))
    content = path.read_bytes()
    arrays = dict(np.load(path))
    for damaged in (content[: len(content) // 2], b"", content[:900] + b"x" + content[901:]):
        path.write_bytes(damaged)
        with pytest.raises(ft.FormatError, match="damaged"):
            ft.load(path)
    for name in rng.choice([name for name in arrays if arrays[name].size], 300):
        changed = arrays[name].copy()
        changed.flat[rng.integers(changed.size)] = rng.choice([0, 1, 3, 9, 120])
        np.savez(path, **arrays | {name: changed[:-1] if rng.random() < 0.2 else changed})
        try:
            outcomes.add(drive(ft.load(path), 20, 23).variable_count > 0)
        except ft.FactreeError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_damage_to_what_describes_a_large_array_is_refused(tmp_path):
    np.savez(path := tmp_path / "item.npz", header=np.zeros(2000))
    content = path.read_bytes()
    for place in [*range(150), *range(len(content) - 80, len(content))]:
        for byte in b"\x0c(\xff":
            path.write_bytes(content[:place] + bytes([byte]) + content[place + 1 :])
            with pytest.raises((ft.FormatError, ft.LimitError)):
                ft.load(path)


def test_pickles_compression_and_later_versions_are_refused(tmp_path):
    path = tmp_path / "item.npz"
    np.savez(path, header=np.array([print], object))
    with pytest.raises(ft.FormatError, match="pickle"):
        ft.load(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.npy", bytes(10**6))
    with pytest.raises(ft.LimitError, match="compressed"):
        ft.load(path)
    np.savez(path, header=np.frombuffer(json.dumps({"version": 99}).encode(), np.uint8))
    with pytest.raises(ft.FormatError, match="later factree"):
        ft.load(path)


def test_a_checkpoint_is_not_taken_for_a_saved_file():
    with pytest.raises(ft.FormatError, match=r"checkpoint=\.\.\.\) wrote it"):
        ft.load(KEPT.parent / "saved_checkpoints" / "version-1.npz")


def test_the_other_formats_verbs_point_to_save_and_load(tmp_path):
    with pytest.raises(ft.FormatError, match=r"ft\.save writes"):
        ft.write(tmp_path / "run.ft", ft.Graph())
    ft.save(tmp_path / "run.ft", ft.Graph())
    with pytest.raises(ft.FormatError, match=r"ft\.load"):
        ft.read(tmp_path / "run.ft")


@pytest.mark.parametrize(
    ("name", "cost", "written"),
    [
        ("colmap", 1313.24337, "model"),
        ("bundler", 8333.87491, "a.out"),
        ("cameras", 8326.58305, "a.g2o"),
    ],
)
def test_what_a_file_of_format_1_kept_of_its_source_is_written_again(name, cost, written, tmp_path):
    graph = ft.load(KEPT / f"source-{name}-1.ft")
    assert ft.write(tmp_path / written, graph) == []
    for each in (graph, ft.read(tmp_path / written)):
        assert ft.solve(each, max_iterations=1).initial_cost == pytest.approx(cost)


def test_files_of_format_2_keep_opening(tmp_path):
    """They were written when the format came, and are never written again."""
    resumed = drive(ft.load(KEPT / "smoother-2.ft"), 20, 30)
    whole = drive(ft.Smoother(lag_steps=7), 0, 30)
    np.testing.assert_allclose(resumed[x[29]].params, whole[x[29]].params, atol=1e-3)
    with pytest.raises(ft.UnknownVariableError, match="left the window"):
        resumed.keep(x[0])
    model = ft.load(KEPT / "source-colmap-2.ft")
    assert ft.write(tmp_path / "model", model) == []
    assert ft.solve(model, max_iterations=1).initial_cost == pytest.approx(1313.24337)


def closures_and_a_false_one(smoother, first, end):
    noise = ft.Noise.sigma(0.01)
    for k in range(first, end):
        smoother.set(x[k], [k, 0, 0])
        if k == 0:
            smoother.fix(x[0])
        for back in (1, 3):
            if k >= back:
                sideways = 5.0 * (back == 3 and k % 10 == 5)
                smoother.add(ft.between(x[k - back], x[k], [back, sideways, 0], noise=noise))
        smoother.update()
    return smoother


def test_a_robust_smoother_of_format_2_keeps_its_verdicts():
    smoother = ft.load(KEPT / "robust-smoother-2.ft")
    assert sum(map(len, smoother.rejected)) == 2
    closures_and_a_false_one(smoother, 20, 30)
    assert sum(map(len, smoother.rejected)) == 3
    np.testing.assert_allclose(smoother[x[29]].to_xytheta(), [29, 0, 0], atol=1e-9)


def test_files_of_every_format_version_keep_opening():
    """They were written by the release that brought each version, and are never written again."""
    expected = ft.solve(varied_graph())
    assert ft.solve(ft.load(KEPT / "graph-1.ft", factors=OWN)).cost == pytest.approx(
        expected.cost, rel=1e-3
    )
    assert ft.load(KEPT / "solution-1.ft", factors=OWN)[x[7]].x == pytest.approx(
        expected[x[7]].x, rel=1e-3
    )
    resumed = drive(ft.load(KEPT / "smoother-1.ft"), 20, 30)
    whole = drive(ft.Smoother(lag_steps=7), 0, 30)
    np.testing.assert_allclose(resumed[x[29]].params, whole[x[29]].params, atol=1e-3)
    assert ft.load(KEPT / "from-g2o-1.ft").source.offsets == {4: (0.1, 0, 0.2, 0, 0.6, 0, 0.8)}
