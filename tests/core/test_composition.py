"""Graphs added to graphs, against the same factors in one graph."""

import pickle

import numpy as np
import pytest

import factree as ft
from tests.support.robots import fleet

X = ft.Variables("x", ft.SE2)
V = ft.Variables("v", ft.Vec2)
UNIT = ft.Noise.sigma(1.0)


def composed(robots, **options):
    graph = ft.Graph()
    for own in robots.maps:
        graph.add(own, **options)
    return graph, graph.add(robots.true_closures), graph.add(robots.false_closures)


def assert_is_the_optimum(solution, robots, unit=1.0):
    poses = robots.poses[robots.ids.ravel()]
    found, wanted = (s[poses[0]].inverse() @ s[poses] for s in (solution, ft.solve(robots.whole)))
    assert solution.converged
    assert abs(found.translation - wanted.translation).max() < 0.02 * unit


@pytest.mark.parametrize("has_values", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_parts_of_a_graph_add_up_to_it(seed, has_values):
    random = np.random.default_rng(seed)
    truth = ft.SE2.exp(np.outer(range(12), [1, 0, 0.2]))
    factors = [ft.prior(X[k], truth[k].retract([0.1, 0, 0]), noise=UNIT) for k in (0, 6)]
    for a, b in [*((k, k + 1) for k in range(11)), (2, 9), (3, 11)]:
        measured = (truth[a].inverse() @ truth[b]).retract(random.normal(0, 0.05, 3))
        factors.append(ft.between(X[a], X[b], measured, noise=UNIT, loss=ft.Huber(0.05)))
    whole, first, second = ft.Graph(), ft.Graph(), ft.Graph()
    for factor, is_first in zip(factors, [True, False, *(np.arange(13) < 6)], strict=True):
        whole.add(factor)
        (first if is_first else second).add(factor)
    second.remove(second.add(ft.position(X[7], [9, 9], noise=UNIT)))
    for graph in (whole, first, second) if has_values else ():
        graph.set(graph.keys(X), truth[graph.keys(X).ids])
    handles = first.add(second)
    assert [first.keys_of(own) for own in handles] == list(map(second.keys_of, second.factors))
    assert first.factor_count == whole.factor_count
    assert ft.solve(first).cost == pytest.approx(ft.solve(whole).cost, rel=1e-6)


def test_shared_variables_keep_their_values_unless_the_other_fixes_them():
    ours, theirs = ft.Graph(), ft.Graph()
    ours.set(V[0:3], [1, 1])
    ours.bound(V[0], lower=0, upper=5)
    ours.add(ft.prior(V[3], [0, 0], noise=UNIT))
    theirs.set(V[0:4], [2, 2])
    theirs.fix(V[1])
    theirs.fix(V[2], [1])
    theirs.bound(V[0], lower=-1, upper=3)
    theirs.add(ft.prior(V[0:3], [-9, 9], noise=UNIT))
    theirs.add(ft.prior(V[3], [4, -4], constraint=">="))
    ours.add(theirs)
    np.testing.assert_array_equal(ours[V[0:4]], [[1, 1], [2, 2], [2, 2], [2, 2]])
    wanted = [[0, 3], [2, 2], [-9, 2], [4, 0]]
    np.testing.assert_allclose(ft.solve(ours)[V[0:4]], wanted, atol=1e-5)
    ours.add(theirs, offset=2**63)
    np.testing.assert_allclose(ft.solve(ours)[V[2**63]], [-1, 3], atol=1e-5)


def test_a_graph_that_is_refused_changes_nothing():
    graph = ft.Graph()
    graph.set(V[0:2], [1, 1])
    graph.fix(V[0])
    graph.bound(V[1], upper=2)
    before = pickle.dumps(graph)
    for change, options, message in [
        (lambda g: (g.set(V[0], [2, 2]), g.fix(V[0])), {}, r"v\[0\] is fixed in both"),
        (lambda g: g.bound(V[1], lower=3), {}, r"No value of v\[1\]"),
        (lambda g: g.set(ft.Variables("v", ft.Vec3)[5], [0, 0, 0]), {}, "is Vec"),
        (lambda g: None, {"offset": -1}, "must not be negative"),
        (lambda g: None, {"offset": 2**64 - 5}, r"past 2\*\*64"),
        (lambda g: None, {"offset": 0.5}, "must be an integer"),
    ]:
        other = ft.Graph()
        other.add(ft.between(X[8], X[9], [1, 0, 0], noise=UNIT))
        change(other)
        with pytest.raises(ft.FactreeError, match=message):
            graph.add(other, **options)
        assert pickle.dumps(graph) == before
    with pytest.raises(ft.InvalidValueError, match="whole graph"):
        graph.add(ft.prior(V[0], [0, 0], noise=UNIT), offset=3)


def test_a_handle_gives_back_its_measurements_and_noise():
    random = np.random.default_rng(0)
    measured = ft.SE2.exp(random.normal(size=(2, 3, 3)))
    roots = random.normal(size=(2, 3, 3, 3))
    covariances = roots @ roots.swapaxes(-1, -2) + np.eye(3)
    ids = np.arange(6).reshape(2, 3)
    graph = ft.Graph()
    handle = graph.add(
        ft.between(X[ids], X[ids + 1], measured, noise=ft.Noise.covariance(covariances))
    )
    singles = [
        graph.add(ft.range(X[0], V[k], k + 1.0, noise=ft.Noise.sigma(0.5))) for k in range(3)
    ]
    np.testing.assert_array_equal(handle.measurements["measured"].params, measured.params)
    np.testing.assert_allclose(handle[1].noise.to_covariance(), covariances[1])
    np.testing.assert_allclose(handle.noise.to_information(), np.linalg.inv(covariances))
    assert singles[2].measurements == {"measured": 3.0}
    assert singles[2].noise.to_sqrt_information().tolist() == [[2.0]]
    handle[0, 0].measurements["measured"].params[...] = 0  # a copy
    again = ft.between(*graph.keys_of(handle), **handle.measurements, noise=handle.noise)
    graph.replace(handle, again)
    np.testing.assert_allclose(handle.measurements["measured"].params, measured.params)
    with pytest.raises(ft.HandleError, match="no noise model"):
        _ = graph.add(ft.prior(V[0], [0, 0], constraint="==")).noise
    with pytest.raises(ft.NoiseError, match="singular"):
        ft.Noise.information(np.ones((2, 2))).to_covariance()


@pytest.mark.parametrize("anchor", [None, "fixed", "prior"])
@pytest.mark.parametrize(("group", "far", "unit"), [(ft.SE2, 5e6, 1.0), (ft.SE3, 0.0, 1e-3)])
def test_closures_align_maps_of_unrelated_frames(anchor, group, far, unit):
    robots = fleet(1, group, anchor=anchor, far=far, unit=unit, steps=40)
    graph, *_ = composed(robots, same_frame=False if anchor == "prior" else None)
    solution = ft.solve(graph)
    assert_is_the_optimum(solution, robots, unit)
    assert len(graph.notes) == (2 if anchor else 0)
    if anchor:
        assert abs(solution[robots.poses[0]].local(robots.truth[0])).max() < 1e-3 * unit


@pytest.mark.parametrize(
    "options",
    [{"group": ft.Sim3, "seed": 1}, {"seed": 0, "steps": 20, "false": 6, "loss": ft.Tukey(200.0)}],
)
def test_maps_align_where_the_chordal_start_cannot_help(options):
    robots = fleet(anchor="fixed", **options)
    assert_is_the_optimum(ft.solve(composed(robots)[0]), robots, 5.0)


@pytest.mark.parametrize(
    ("options", "same_frame"),
    [
        ({"false": 20, "far": 5e6}, False),
        ({"false": 60, "anchor": "prior", "unit": 1e3}, False),
        ({"false": 10, "anchor": "origin"}, None),
        ({"false": 4, "cluster": 6, "anchor": "fixed"}, False),
        ({"false": 10, "anchor": "prior"}, True),  # the priors are then false too
        pytest.param({"false": 20, "group": ft.SE3, "far": 5e6}, False, marks=pytest.mark.slow),
    ],
)
def test_false_closures_between_maps_are_rejected(options, same_frame):
    robots = fleet(2, steps=50, **options)
    graph, true, false = composed(robots, same_frame=same_frame)
    solution = ft.solve(graph, robust=True)
    assert solution.is_rejected(false).all()
    assert not solution.is_rejected(true).any()
    assert_is_the_optimum(solution, robots, options.get("unit", 1.0))


def test_an_anchor_holds_until_its_map_is_joined(tmp_path):
    robots = fleet(0, anchor="fixed", steps=10)
    firsts = robots.poses[robots.ids[:, 0]]
    graph = ft.Graph()
    for own in robots.maps:
        graph.add(own)
    assert np.isfinite(ft.solve(graph).covariance(graph.keys("pose"))).all()
    graph.fix(firsts[2])  # now it is meant
    ft.save(tmp_path / "apart.ft", graph)
    graph = ft.load(tmp_path / "apart.ft")
    assert graph.is_fixed(firsts).all()
    closures = ft.Graph()
    closures.add(robots.true_closures)
    graph.add(closures)
    assert graph.is_fixed(firsts).tolist() == [False, False, True]
    assert composed(robots, same_frame=True)[0].is_fixed(firsts).all()


def test_a_georeferenced_map_gives_the_frame():
    robots = fleet(3, anchor="fixed", robots=2, steps=30)
    world = ft.SE2.from_xytheta([4e5, 5e6, 2.0]) @ robots.truth
    located = robots.maps[1]
    located.free(robots.poses[robots.ids[1, 0]])
    located.add(ft.position(robots.poses[robots.ids[1]], world[30:].translation, noise=UNIT))
    solution = ft.solve(composed(robots)[0])
    np.testing.assert_allclose(solution[robots.poses[0]].translation, world[0].translation, 0, 0.5)


@pytest.mark.parametrize("second", ["prior", "position", "positions"])
def test_priors_away_from_the_origin_are_measurements(second):
    robots = fleet(0, robots=2, steps=20)
    world = ft.SE2.from_xytheta([4e5, 5e6, 2.0]) @ robots.truth
    poses = robots.poses[robots.ids.ravel()]
    anchors = {
        "prior": ft.prior(poses[20], world[20], noise=ft.Noise.sigma(0.01)),
        "position": ft.position(poses[20], world[20].translation, noise=ft.Noise.sigma(0.01)),
        "positions": ft.position(poses[20:], world[20:].translation, noise=UNIT),
    }
    first = ft.prior(poses[0], world[0], noise=ft.Noise.sigma(0.01))
    robots.whole.free(poses[0])
    robots.whole.set(poses, world)
    for own, anchor in zip(robots.maps, [first, anchors[second]], strict=True):
        own.add(anchor)
        robots.whole.add(anchor)
    graph, *_ = composed(robots)
    assert graph.factor_count == robots.whole.factor_count
    assert ft.solve(graph).cost == pytest.approx(ft.solve(robots.whole).cost, rel=1e-4)
    assert "Kept the anchor of pose[0]" in graph.notes[0]
    assert not composed(robots, same_frame=True)[0].notes


def test_a_fix_of_any_pose_yields_and_headings_place_no_map():
    @ft.factor
    def compass(pose: ft.SE2, heading: ft.Scalar):
        return ft.wrap_angle(pose.angle - heading)

    robots = fleet(0, robots=2, steps=20)
    lasts = robots.poses[robots.ids[:, -1]]
    for own, last in zip(robots.maps, lasts, strict=True):
        own.fix(last)
        own.add(compass(own.keys("pose"), 0.0, noise=ft.Noise.sigma(1e3)))
    graph, *_ = composed(robots)
    assert graph.is_fixed(lasts).tolist() == [True, False]
    assert_is_the_optimum(ft.solve(graph), robots)


def test_anchors_of_one_frame_stay_through_later_additions(tmp_path):
    robots = fleet(0, anchor="fixed", steps=10)
    graph = robots.maps[0]
    graph.add(robots.maps[1], same_frame=True)
    ft.save(tmp_path / "two.ft", graph)
    graph = ft.load(tmp_path / "two.ft")
    graph.add(robots.maps[2])
    graph.add(robots.true_closures)
    assert graph.is_fixed(robots.poses[robots.ids[:, 0]]).tolist() == [True, True, False]


def test_two_paths_through_the_same_ids_are_refused():
    graph = fleet(0, steps=10).maps[0]
    other = fleet(1, steps=10).maps[0]
    with pytest.raises(ft.InvalidValueError, match=r"path through pose\[1\].*offset="):
        graph.add(other)
    assert graph.factor_count == 9
    graph.add(other, offset=0)
    assert (graph.factor_count, graph.notes) == (18, [])
    graph.add(other, offset=5)
    assert "offset 5 is too small" in graph.notes[0]
