"""Tests that four ranks run together, started by test_mpi.py. One process is their oracle."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import factree as ft
from factree.backends.mpi import routes
from factree.backends.mpi.ranks import Ranks
from factree.core.problem import Problem
from factree.core.rebuild import add_factors, add_variables, factors_from
from factree.io import streams
from factree.io.archive import checkpoint
from factree.io.colmap import binary
from factree.nonlinear.schur import system as schur_system
from tests.io.test_bundle_files import BAL, rig_model
from tests.nonlinear.test_schur import depth, mixed_graph
from tests.support.counting_comm import CountingComm
from tests.support.oracles import UNIT, data_file
from tests.support.places import ROOT
from tests.support.samples import damaged
from tests.support.scenes import CAMERA, POINT, POSE, displaced_survey, pinhole_scene

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank
GROUPS = {"4": WORLD, "2+2": WORLD.Split(RANK // 2), "3+1": WORLD.Split(RANK // 3)}
SOLVERS = ["dense-schur", "sparse-schur", "iterative-schur"]


@pytest.fixture
def folder(tmp_path):
    yield Ranks(WORLD).from_rank(0, tmp_path)
    Ranks(WORLD).total(0)


def once(action, *arguments, **options):
    """On the first rank, while the others wait."""
    ranks = Ranks(WORLD)  # whose waits sleep, where MPI's own would spin on the cores
    ranks.total(0)
    if RANK == 0:
        action(*arguments, **options)
    ranks.total(0)


def part_of(graph, comm, *, idle=0, every_value=False):
    """Factors go by the id of their first point, if any, to all but the first `idle` ranks."""
    part = ft.Graph()
    problem = Problem.of(graph)
    batches = []
    used = np.full(len(problem.flags), every_value)
    for batch in problem.batches:
        ids = [f.table.ids[rows] for f, rows in batch.variables if f.table.family.name == "point"]
        keys = ids[0] if ids else np.arange(batch.count)
        batches.append(batch.take(np.flatnonzero(keys % (comm.size - idle) + idle == comm.rank)))
        used[np.concatenate(batches[-1].members())] = True
    if used.any():
        add_variables(part, problem, used)
        add_factors(part, batches)
    return part


def assert_same(found, expected, part, tolerance=1e-6):
    assert found.converged
    assert found.cost == pytest.approx(expected.cost, rel=1e-8)
    assert found.initial_cost == pytest.approx(expected.initial_cost, rel=1e-12)
    for keys in map(part.keys, part.variables):
        own, other = (getattr(s[keys], "params", s[keys]) for s in (found, expected))
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("group", "solver", "method"),
    [
        *((group, solver, "levenberg-marquardt") for group in GROUPS for solver in SOLVERS),
        ("4", "auto", "gauss-newton"),
    ],
)
def test_every_kind_of_factor_reaches_the_optimum_of_one_process(group, solver, method):
    graph = mixed_graph(0)
    comm = GROUPS[group]
    expected = ft.solve(graph, linear_solver="cholesky")
    part = part_of(graph, comm, every_value=group == "2+2")
    found = ft.solve(part, comm=comm, linear_solver=solver, method=method, tolerance=1e-13)
    assert_same(found, expected, part, 1e-4)
    assert found.rank_count == comm.size


@pytest.mark.parametrize("method", ["levenberg-marquardt", "dog-leg"])
def test_failed_steps_are_those_of_one_process(method):
    graph = ft.simulate_bundle(6, 200, start_error=200, seed=2).graph
    ft.fix_gauge(graph)
    options = {"linear_solver": "dense-schur", "method": method, "max_iterations": 8}
    expected = ft.solve(graph, **options).history
    found = ft.solve(part_of(graph, WORLD, idle=1), comm=WORLD, **options).history
    assert not all(step.accepted for step in expected)
    np.testing.assert_allclose([s[:4] for s in found], [s[:4] for s in expected], rtol=1e-4)


def test_a_sparse_system_has_the_blocks_of_all_ranks_and_auto_chooses_alike():
    """Each rank sees one stretch of a corridor."""
    camera = ft.PinholeCamera([500, 500, 0, 0])
    graph = ft.Graph()
    rng = np.random.default_rng(0)
    count = 400
    poses = ft.SE3.exp(np.outer(np.arange(count), [1, 0, 0, 0, 0, 0]))
    seen = np.arange(8 * (count - 2)).repeat(3)
    places = np.arange(8 * (count - 2)) / 8
    points = rng.uniform([0, -3, 4], [1, 3, 8], (len(places), 3)) + np.outer(places, [1, 0, 0])
    images = seen // 8 + np.arange(len(seen)) % 3
    pixels = camera.project(poses[images].inverse() @ points[seen]) + rng.normal(
        0, 1, (len(seen), 2)
    )
    part = ft.Graph()
    for own, rows in ((graph, seen >= 0), (part, seen * WORLD.size // len(points) == RANK)):
        own.set(POSE[0:count], poses)
        own.set(POINT[seen[rows]], points[seen[rows]])
        own.fix(POSE[0:count:20])
        own.add(
            ft.projection(POSE[images[rows]], camera, POINT[seen[rows]], pixels[rows], noise=UNIT)
        )
    found = ft.solve(part, comm=WORLD)
    expected = ft.solve(graph)
    assert found.linear_solver == expected.linear_solver == "sparse-schur"
    assert found.iterations == expected.iterations
    assert_same(found, expected, part)


def test_single_precision_goes_by_the_size_of_the_whole(monkeypatch):
    monkeypatch.setattr(
        schur_system, "_MOST_DOUBLE_COUPLINGS", 1000
    )  # which the idle rank is under
    graph = ft.simulate_bundle(5, 100).graph
    found = ft.solve(part_of(graph, WORLD, idle=1), comm=WORLD, linear_solver="iterative-schur")
    assert found.cost == pytest.approx(ft.solve(graph).cost, rel=1e-6)


def test_what_one_rank_sets_or_fixes_holds_on_those_that_only_mention_it():
    graph, handle, _ = pinhole_scene()
    graph.fix(POSE[0])
    graph.fix(POSE[1], [0])
    part = ft.Graph()
    (poses, _, seen) = graph.keys_of(handle)
    own = seen.ids % WORLD.size == RANK
    add_factors(part, [Problem.of(graph).batches[0].take(np.flatnonzero(own))])
    part.set(seen[own], graph[seen[own]])
    if RANK == 2:
        add_variables(part, Problem.of(graph), np.arange(graph.variable_count) < 7)
    for own in (graph, part) if RANK == 2 else (graph,):  # a family that only one rank has
        own.set((bias := ft.Variables("bias", ft.Scalar))[0], 0.0)
        own.add(depth(POINT[2], bias[0], poses[0], 6.0, noise=UNIT))
    assert_same(ft.solve(part, comm=WORLD), ft.solve(graph), part, 1e-4)


@pytest.mark.parametrize("false_count", [0, 1])
def test_the_reason_has_the_chi_square_remark_of_one_process(false_count):
    graph = ft.simulate_bundle(5, 100).graph
    (batch,) = Problem.of(graph).batches
    moved = factors_from(batch.take(np.arange(false_count)))
    moved.columns.arguments[-1] += 40
    graph.add(moved)
    for solution in ft.solve(graph), ft.solve(part_of(graph, WORLD, idle=1), comm=WORLD):
        assert ("fail the chi-square check" in solution.reason) == bool(false_count)


def test_a_displaced_reconstruction_is_georeferenced():
    part = part_of(displaced_survey(5e6, 2.0, 50), WORLD, idle=1)
    found = ft.solve(part, comm=WORLD)
    assert (found.converged, found.start) == (True, "alignment")
    assert found.cost == pytest.approx(ft.solve(displaced_survey()).cost, rel=1e-6)


def test_a_free_gauge_is_reported_and_a_held_one_is_not():
    graph = ft.simulate_bundle(5, 100).graph
    assert "not unique" in ft.solve(part_of(graph, WORLD, idle=1), comm=WORLD).reason
    ft.fix_gauge(graph)
    assert "not unique" not in ft.solve(part_of(graph, WORLD, idle=1), comm=WORLD).reason


def test_a_costly_piece_does_not_end_the_descent_of_another():
    graph = displaced_survey()
    other = ft.Variables("other", ft.Scalar)
    alone = ft.solve(graph)
    for value in (-1e4, 1e4):
        graph.add(ft.prior(other[0:4000], value, noise=UNIT))
    graph.set(other[0:4000], 0.0)
    part = part_of(graph, WORLD)
    found = ft.solve(part, comm=WORLD)
    points = part.keys(POINT)
    assert found.converged
    np.testing.assert_allclose(found[points], alone[points], atol=1e-4)


def test_only_sums_over_cameras_are_exchanged():
    def bytes_of_an_iteration(points):
        comm = CountingComm(WORLD)
        marks = []
        part = part_of(ft.simulate_bundle(5, points).graph, WORLD)
        ft.solve(part, comm=comm, max_iterations=2, callback=lambda _: marks.append(comm.bytes))
        return marks[1] - marks[0]

    assert 0 < bytes_of_an_iteration(200) == bytes_of_an_iteration(2000)


@pytest.mark.parametrize(
    ("name", "solver"),
    [("ladybug-49-7776-pre.txt.bz2", "auto"), ("trafalgar-21-11315-pre.txt.gz", "iterative-schur")],
)
def test_real_files_reach_the_cost_of_one_process(name, solver):
    path = data_file(f"bal/{name}")
    expected = Ranks(WORLD).from_rank(0, RANK or ft.solve(ft.read(path), linear_solver=solver).cost)
    part = ft.read(path, comm=WORLD)
    assert ft.solve(part, comm=WORLD, linear_solver=solver).cost == pytest.approx(
        expected, rel=1e-6
    )
    counts = WORLD.allgather(part.factor_count)
    assert max(counts) < 1.01 * min(counts)


def test_a_part_has_no_covariances_even_when_it_is_saved(tmp_path):
    found = ft.solve(part_of(pinhole_scene()[0], WORLD), comm=WORLD)
    ft.save(tmp_path / "part", found)
    for solution in (found, ft.load(tmp_path / "part")):
        assert solution.initial_cost == WORLD.bcast(found.initial_cost)
        for ask in (lambda s: s.covariance(POSE[0]), ft.Solution.chi_square):
            with pytest.raises(ft.InvalidValueError, match="needs the whole graph"):
                ask(solution)


def mistakes():
    def on(rank, action):
        return lambda part: action(part) if rank in (RANK, None) else None

    prior = ft.prior(POSE[1], ft.SE3.identity(), noise=UNIT)
    unset = ft.Variables("bias", ft.Scalar)[0]
    return [
        (on(1, lambda g: g.set(POSE[2], ft.SE3.identity())), r"pose\[2\] has different values"),
        (on(None, lambda g: g.set(POINT[999], [RANK, 0, 0])), r"point\[999\] has different values"),
        (on(3, lambda g: g.fix(CAMERA[0], [2])), r"camera\[0\] is fixed differently"),
        (on(None, lambda g: g.add(prior)), r"prior factor 0 on pose\[1\] is on every rank"),
        (on(None, lambda g: g.add(ft.prior(unset, RANK, noise=UNIT))), "initial value on none"),
        (on(2, lambda g: g.set(POINT[2], [0, 0, -500.0])), r"On rank 2: projection .* point\[2\]"),
        (
            on(None, lambda g: g.set(ft.Variables("v", ft.Vec(RANK + 1))[0], np.ones(RANK + 1))),
            "family v",
        ),
        (on(1, lambda _: {"method": "newton"}), "method must be one of"),
        (on(1, lambda _: {"tolerance": 0.1}), "must agree on tolerance"),
        (on(3, lambda _: {"checkpoint": "unused"}), "whether there is a checkpoint"),
        (on(None, lambda _: {"linear_solver": "qr"}), "On MPI, linear_solver must be"),
        (on(None, lambda _: {"device": "cuda"}), "comm"),
    ]


@pytest.mark.parametrize(("mistake", "message"), mistakes())
def test_a_mistake_on_any_rank_is_raised_on_all(mistake, message):
    part = part_of(pinhole_scene()[0], WORLD, every_value=False)
    options = result if isinstance(result := mistake(part), dict) else {}
    with pytest.raises(ft.FactreeError, match=message):
        ft.solve(part, comm=WORLD, **options)


def test_the_whole_graph_on_every_rank_is_refused():
    with pytest.raises(ft.InvalidValueError, match="would count 4 times"):
        ft.solve(pinhole_scene()[0], comm=WORLD)


def test_ranks_that_are_out_of_step_do_not_wait_for_each_other():
    ranks = Ranks(WORLD)
    with pytest.raises(ft.RankError, match="out of step"), ranks.together():
        ranks.add_up(np.zeros(3 + (RANK == 1)))


def test_one_ranks_callback_stops_or_fails_all():
    part = part_of(pinhole_scene()[0], WORLD)
    found = ft.solve(part, comm=WORLD, callback=(lambda s: s.number == 2) if RANK == 3 else None)
    assert (found.iterations, found.reason) == (2, "the callback stopped it")
    with pytest.raises(ZeroDivisionError if RANK == 2 else ft.RankError, match="by zero"):
        ft.solve(part, comm=WORLD, callback=lambda _: 0 / (RANK - 2))


def test_ctrl_c_on_one_rank_interrupts_all_and_saves_a_checkpoint(folder):
    def interrupt(step):
        if (RANK, step.number) == (1, 2):
            os.kill(os.getpid(), signal.SIGINT)

    part = part_of(pinhole_scene()[0], WORLD)
    with pytest.raises(ft.Interrupted) as caught:
        ft.solve(part, comm=WORLD, callback=interrupt, checkpoint=folder / "state")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    stopped = caught.value.solution
    assert stopped.cost == pytest.approx(ft.solve(part, comm=WORLD, max_iterations=2).cost)
    assert ft.solve(part, comm=WORLD, checkpoint=folder / "state").history[:2] == WORLD.bcast(
        stopped.history
    )


def test_a_checkpoint_is_resumed_by_another_count_of_ranks(folder, monkeypatch):
    monkeypatch.setattr(checkpoint, "_ROWS_AT_ONCE", 7)
    graph = mixed_graph(0)
    comm = GROUPS["3+1"]
    expected = ft.solve(graph, linear_solver="dense-schur")
    with pytest.raises((ZeroDivisionError, ft.RankError)):
        ft.solve(
            part_of(graph, WORLD),
            comm=WORLD,
            callback=lambda step: 0 / (abs(step.number - 3) + RANK),
            checkpoint=folder / "state",
            checkpoint_seconds=0,
        )
    if comm.rank == 0:
        shutil.copy(folder / "state", folder / f"state{comm.size}")
    part = part_of(graph, comm)
    seen = []
    found = ft.solve(part, comm=comm, checkpoint=folder / f"state{comm.size}", callback=seen.append)
    assert (found.start, seen[0].number) == ("checkpoint", 4)
    assert seen[0].cost < found.history[2].cost == pytest.approx(expected.history[2].cost)
    assert_same(found, expected, part, 1e-4)


def test_a_checkpoint_of_the_first_version_is_resumed(folder):
    once(
        shutil.copy,
        Path(__file__).parents[1] / "saved_checkpoints" / "version-1.npz",
        folder / "state",
    )
    once((folder / "problem.bal").write_text, BAL)
    found = ft.solve(
        ft.read(folder / "problem.bal", comm=WORLD), comm=WORLD, checkpoint=folder / "state"
    )
    assert (found.start, found.converged) == ("checkpoint", True)


def test_a_checkpoint_of_anything_else_is_refused_and_left_alone(folder):
    def solve(graph, name="state"):
        ft.solve(part_of(graph, WORLD), comm=WORLD, checkpoint=folder / name, max_iterations=1)

    def refuse(graph, content, message):
        once((folder / "other").write_bytes, content)
        with pytest.raises(ft.FormatError, match=message):
            solve(graph, "other")
        assert (folder / "other").read_bytes() == content

    def with_header(**changes):
        arrays = dict(np.load(folder / "state"))
        header = json.dumps(json.loads(arrays["header"].tobytes()) | changes).encode()
        once(np.savez, folder / "changed", **arrays | {"header": np.frombuffer(header, np.uint8)})
        return (folder / "changed.npz").read_bytes()

    def scene(gain=1.0, height=1.0):
        graph = pinhole_scene()[0]

        @ft.factor
        def above(point: ft.Vec3, measured: ft.Scalar):
            return gain * point[2] - measured

        graph.add(above(POINT[3], height, noise=UNIT))
        return graph

    solve(graph := scene())
    saved = (folder / "state").read_bytes()
    fixed = scene()
    fixed.fix(POSE[0], [1])
    refuse(scene(height=1 + 1e-12), saved, "another problem")
    refuse(fixed, saved, "another problem")
    refuse(scene(gain=2.0), saved, "function has changed")
    refuse(graph, with_header(version=2), "later factree")
    refuse(graph, with_header(families=["point", "camera", "pose"]), "damaged")
    middle = len(saved) // 2
    for broken in (
        saved[:middle],
        saved[:middle] + bytes(300) + saved[middle + 300 :],
        b"",
        b"1 2",
    ):
        refuse(graph, broken, "damaged, or is no checkpoint")
    once(ft.save, folder / "graph", pinhole_scene()[0])
    refuse(graph, (folder / "graph").read_bytes(), "ft.save wrote it")
    with pytest.raises(FileNotFoundError, match="absent"):
        solve(graph, "absent/state")


def test_a_checkpoint_that_is_damaged_at_random_is_refused_or_harmless(folder):
    part = part_of(pinhole_scene()[0], WORLD)
    path = folder / "state"
    rng = np.random.default_rng(0)
    options = {"comm": WORLD, "checkpoint": path, "max_iterations": 2}
    best = ft.solve(part, **options).cost
    content = RANK or path.read_bytes()
    refusals = 0
    for _ in range(50):
        once(path.write_bytes, edited := RANK or damaged(content, rng))
        try:
            found = ft.solve(part, **options)
        except (ft.FormatError, ft.LimitError):
            refusals += 1
            assert RANK or path.read_bytes() == edited
        else:
            assert found.cost == pytest.approx(best)
            assert [step.number for step in found.history] == [1, 2]
    assert 0 < refusals < 50


@pytest.mark.parametrize("layout", ["plain", "shuffled", "one number a line"])
def test_bal_is_split_and_joined_as_it_was(folder, monkeypatch, layout):
    monkeypatch.setattr(streams, "_CHUNK", 50 if layout == "one number a line" else 900)
    source = folder / "source.bal.gz"
    out = folder / "out.bal"
    whole = ft.simulate_bundle(4, 60 if layout == "one number a line" else 300).graph
    whole.set(POINT[whole.variable_count - 4], [1, 2, 3])  # which nothing sees
    once(ft.write, out, whole)
    lines = out.read_text().splitlines()
    count = whole.factor_count
    if layout == "shuffled":
        lines[1 : count + 1] = np.random.default_rng(0).permutation(lines[1 : count + 1])
    text = "\n".join(lines) + "\n"

    def save():
        with streams.replacing(source) as stream:
            stream.write(
                text.replace(" ", "\r\n" if layout == "one number a line" else " ").encode()
            )

    once(save)
    part = ft.read(source, comm=WORLD)
    assert part.notes == ft.read(source).notes != []
    assert abs(part.factor_count - count / 4) <= 4
    assert WORLD.allreduce(part.variable_count - 4) == whole.variable_count - 4
    assert ft.write(folder / "again.bal", part, comm=WORLD) == []
    assert (folder / "again.bal").read_text() == text


def test_parts_that_were_built_in_python_are_written_as_one_bal_file(folder):
    whole = ft.simulate_bundle(4, 100).graph
    part = part_of(whole, WORLD, idle=1, every_value=RANK == 2)
    if RANK == 1:
        part.set(POINT[2**63], [1, 2, 3])
    found = ft.solve(part, comm=WORLD)
    assert "ids are not carried" in ft.write(folder / "out.txt", part, found, comm=WORLD)[0]
    written = ft.read(folder / "out.txt")
    assert (written.factor_count, written.variable_count) == (whole.factor_count, 105)
    assert ft.solve(written, max_iterations=0).cost == pytest.approx(found.cost, rel=1e-12)
    with pytest.raises(ft.FormatError, match="only as bal"):
        ft.write(folder / "out.g2o", part, found, comm=WORLD)
    with pytest.raises(FileNotFoundError):
        ft.write(folder / "absent" / "out.bal", part, found, comm=WORLD)


def test_a_rank_that_fails_while_writing_leaves_the_old_file(folder, monkeypatch):
    def fail_later(self, *arguments):
        if RANK == 3 and list(folder.glob(".factree-*")):
            raise MemoryError
        return exchange(self, *arguments)

    once((folder / "out.bal").write_text, "old")
    part = part_of(ft.simulate_bundle(4, 100).graph, WORLD)
    exchange = routes.Ranks.exchange
    monkeypatch.setattr(routes.Ranks, "exchange", fail_later)
    with pytest.raises(ft.LimitError, match="needs more memory"):
        ft.write(folder / "out.bal", part, comm=WORLD)
    WORLD.Barrier()
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("out.bal", "old")]


@pytest.mark.parametrize(
    "text",
    [
        BAL.replace("1 1 -9", "2 1 -9"),
        BAL.replace("0 1 7", "0 1.5 7"),
        BAL.replace("2 2 4", "2 2 190000000"),
        BAL.replace("1 0 -5 21", "1 -5 21"),
        BAL.replace("0.05", "0,05"),
        BAL[:-12],
        BAL + "7\n8\n" * 20,
        "",
    ],
)
def test_bad_bal_files_get_the_message_of_one_process(folder, monkeypatch, text):
    monkeypatch.setattr(streams, "_CHUNK", 8)
    once((folder / "bad.bal").write_text, text)
    with pytest.raises(ft.FormatError) as expected:
        ft.read(folder / "bad.bal")
    with pytest.raises(ft.FormatError) as found:
        ft.read(folder / "bad.bal", comm=WORLD)
    assert str(found.value) == str(expected.value)


def test_g2o_is_refused_with_a_cure():
    with pytest.raises(ft.FormatError, match=r"only BAL, Bundler and COLMAP .*factree convert"):
        ft.read(ROOT / "examples" / "streets.g2o", comm=WORLD)


@pytest.mark.parametrize("points", [2, 200])
def test_bundler_is_split_and_joined_as_in_one_process(folder, monkeypatch, points):
    once(ft.write, source := folder / "source.out", ft.simulate_bundle(4, points).graph)
    whole = ft.read(source)
    monkeypatch.setattr(streams, "_CHUNK", 40 * points)
    part = ft.read(source, comm=WORLD)
    assert part.factor_count == pytest.approx(whole.factor_count / 4, abs=15)
    once(ft.write, folder / "whole.out", whole)
    assert ft.write(folder / "parts.out", part, comm=WORLD) == []
    assert (folder / "parts.out").read_bytes() == (folder / "whole.out").read_bytes()
    assert "colours" in ft.write(folder / "parts.bal", part, comm=WORLD)[0]
    costs = [ft.solve(g, max_iterations=0).cost for g in (whole, ft.read(folder / "parts.bal"))]
    assert costs[0] == pytest.approx(costs[1], rel=1e-12)
    lines = source.read_text().splitlines()[:-1]
    once(source.write_text, "\n".join([*lines, "1 9 0 0 0"]))
    with pytest.raises(ft.FormatError, match=f":{len(lines) + 1}: the index of a camera"):
        ft.read(source, comm=WORLD)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["crane_mast_text", "test_colmap_binary", "rigs"])
def test_colmap_is_split_solved_and_joined_as_in_one_process(folder, monkeypatch, name):
    monkeypatch.setattr(binary, "_POINTS_AT_ONCE", 50 if name == "rigs" else 500)
    if name == "rigs":
        once(
            lambda pycolmap: rig_model(pycolmap).write_binary(folder),
            pytest.importorskip("pycolmap"),
        )
    source = folder if name == "rigs" else data_file(f"colmap/{name}")
    whole = ft.read(source)
    part = ft.read(source, comm=WORLD)
    assert part.notes == whole.notes
    assert part.factor_count == pytest.approx(whole.factor_count / 4, abs=50)  # a few tracks
    for graph in (whole, part):
        for handle in graph.factors:
            poses, *_, points = graph.keys_of(handle)
            graph.remove(handle[(poses.ids + points.ids) % 11 == 0])
    once(ft.write, folder / "whole", whole)
    ft.write(folder / "parts", part, comm=WORLD)
    assert files_in(folder / "parts") == files_in(folder / "whole")

    found = ft.solve(part, comm=WORLD, max_iterations=3)
    assert found.cost == pytest.approx(ft.solve(whole, max_iterations=3).cost, rel=1e-6)
    ft.write(folder / "solved", part, found, comm=WORLD, format="colmap-text")
    assert ft.solve(ft.read(folder / "solved"), max_iterations=0).cost == pytest.approx(found.cost)
    with pytest.raises(ft.FormatError, match="Pass comm="):
        ft.write(folder / f"alone{RANK}", part)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda words: ["0", *words[1:]], "two points have the id 0"),
        (lambda words: [*words[:-1], "9999"], "names feature 9999 of image"),
        (lambda words: [*words[:-2], "77", "0"], "names image 77"),
        (lambda words: words[:-1], r"points3D.txt:61: a point needs"),
    ],
)
def test_bad_colmap_models_are_refused_on_all_ranks(folder, change, message):
    once(ft.write, folder / "model", pinhole_scene()[0], format="colmap-text")
    *lines, last = (path := folder / "model" / "points3D.txt").read_text().splitlines()
    once(path.write_text, "\n".join([*lines, " ".join(change(last.split()))]))
    with pytest.raises(ft.FormatError, match=message):
        ft.read(folder / "model", comm=WORLD)
