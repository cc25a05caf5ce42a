"""Opens reports in headless Chromium, with no network, and uses them."""

import itertools
import shutil

import numpy as np
import pytest

import factree as ft
from tests.cli.test_command import EXAMPLE, run
from tests.plot.test_plot import ODD_NAMES, UNIT, named_graph, named_net, tree, x

# The count and the mean place of the canvas's pixels that are near a colour.
PIXELS = """async ([red, green, blue]) => {
    await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
    const canvas = document.querySelector("canvas");
    const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let count = 0, x = 0, y = 0;
    for (let k = 0; k < data.length; k += 4) {
        const gap = Math.hypot(data[k] - red, data[k + 1] - green, data[k + 2] - blue);
        if (data[k + 3] < 20 || gap > 20) continue;
        count++; x += (k / 4) % width + 0.5; y += Math.floor(k / 4 / width) + 0.5;
    }
    return [count, x / count, y / count];
}"""
PATH = (31, 95, 168)
MARK = (230, 24, 155)
POINT = (224, 154, 27)
CLOUD = (138, 146, 156)
REJECTED = (209, 50, 45)
on_a_phone = pytest.mark.parametrize(
    "visit", [{"viewport": {"width": 375, "height": 667}, "has_touch": True}], indirect=True
)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, tmp_path, request):
    """Opens report.html. No script may fail, and nothing else may be fetched."""
    page = browser.new_page(offline=True, **getattr(request, "param", {}))
    troubles = []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on(
        "request", lambda request: request.resource_type == "document" or troubles.append(request)
    )

    def visit():
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield visit
    page.close()
    assert troubles == []


def pixels(page, colour):
    return np.array(page.evaluate(PIXELS, colour), float)


def drag(page, dx, dy):
    box = page.locator("#viewer").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 150)
    page.mouse.down()
    page.mouse.move(box["x"] + 300 + dx, box["y"] + 150 + dy, steps=3)
    page.mouse.up()


def swipe(page, fingers, dx, dy):
    session = page.context.new_cdp_session(page)
    box = page.locator("#viewer").bounding_box()
    for step in range(6):
        left = box["x"] + 100 + dx * step / 5
        top = box["y"] + 200 + dy * step / 5
        points = [{"x": left + 100 * k, "y": top, "id": k} for k in range(fingers)]
        kind = "touchMove" if step else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def name_at(page, left, top):
    page.hover("canvas", position={"x": left, "y": top})
    return page.inner_text("#tip")


def test_the_command_writes_a_map_to_pan_and_zoom(visit, tmp_path):
    source = shutil.copy(EXAMPLE, tmp_path / "<b>$x$ & é.g2o")
    assert run("report", source, "-o", tmp_path / "report.html").returncode == 0
    page = visit()
    assert page.inner_text("h1") == page.title() == str(source)
    assert page.inner_text("#outcome").startswith("Converged")
    assert "Every variable is determined" in page.inner_text("#diagnosis")
    assert page.evaluate("[...document.images].map((i) => i.naturalWidth > 0)") == [True, True]
    graph = ft.read(source)
    worst = 2 * ft.solve(graph).costs(graph.factors[0]).max()
    assert page.inner_text("#worst-factors td >> nth=0") == f"{worst:.5g}"

    before = pixels(page, PATH)
    drag(page, 60, 0)
    assert np.allclose(pixels(page, PATH)[1:] - before[1:], [60, 0], atol=1)
    page.mouse.wheel(0, 400)
    page.wait_for_timeout(100)
    assert pixels(page, PATH)[0] < 0.7 * before[0]
    page.click("#fit")
    assert np.allclose(pixels(page, PATH), before, rtol=0.02)
    page.get_by_label("pose (500)").uncheck()
    assert pixels(page, PATH)[0] == 0


def test_one_pose_in_100_000_can_be_found_far_from_the_origin(visit, tmp_path):
    graph, truth = ft.simulate_pose_graph(100_000)
    poses = graph.keys("pose")
    far = ft.SE2.from_xytheta([5e5, 5e6, 0])
    graph.set(poses, far @ truth)
    culprit = poses[77_777]
    graph.add(ft.position(culprit, [0, 0], noise=ft.Noise.sigma(1e5), loss=ft.Cauchy(1.0)))
    ft.plot.report(tmp_path / "report.html", graph, solution := ft.solve(graph))
    assert (tmp_path / "report.html").stat().st_size < 8e6
    page = visit()
    assert pixels(page, PATH)[0] > 1000
    assert page.locator("body *").count() < 300
    drag(page, 40, 40)
    page.click("#worst-factors button >> nth=0")
    place = name_at(page, *pixels(page, MARK)[1:]).split(maxsplit=1)[1]
    assert np.allclose(np.array(place.split(","), float), solution[culprit].translation, atol=0.3)


def test_a_bundle_turns_and_names_its_gauge(visit, tmp_path):
    ft.plot.report(tmp_path / "report.html", ft.simulate_bundle(8, 200)[0])
    page = visit()
    assert "1 scale" in page.inner_text("#diagnosis")
    page.click("#worst-factors button >> nth=0")
    before = pixels(page, MARK)
    drag(page, 120, 60)
    after = pixels(page, MARK)
    assert abs(after[0] - before[0]) > 5
    assert np.allclose(after[1:], before[1:], atol=2)  # it turns about what is in view


def test_a_free_landmark_is_diagnosed_and_shown(visit, tmp_path):
    graph = ft.Graph()
    graph.add(ft.between(x[0:5], x[1:6], [1, 0, 0.3], noise=UNIT))
    graph.fix(x[0])
    graph.set(tree[2**64 - 1], [1, 3])
    graph.add(ft.range(x[1], tree[2**64 - 1], 3.0, noise=UNIT))
    with pytest.raises(ft.UnderconstrainedError) as failure:
        ft.solve(graph, method="gauss-newton")
    ft.plot.report(tmp_path / "report.html", graph, failure.value)
    page = visit()
    assert page.inner_text("#outcome").startswith("The solve failed")
    assert "under-observed" in page.inner_text("#diagnosis")
    page.click("#diagnosis button")
    assert name_at(page, *pixels(page, MARK)[1:]).startswith(f"tree[{2**64 - 1}]")


def test_graphs_that_cannot_even_start_get_a_page(visit, tmp_path):
    @ft.factor
    def depth(point: ft.Vec2):
        return np.log(point[1])

    graph = ft.Graph()
    ft.plot.report(tmp_path / "report.html", graph)
    assert "none" in visit().inner_text(".facts")
    graph.add(depth(tree[0:3], noise=UNIT))
    graph.set(tree[0], [0, 2])
    ft.plot.report(tmp_path / "report.html", graph)
    assert "tree[1..2] has no value" in visit().inner_text("#diagnosis")
    graph.set(tree[1:3], [[1, -1], [2, 1]])
    ft.plot.report(tmp_path / "report.html", graph)
    page = visit()
    assert page.inner_text("#worst-factors td >> nth=1") == "depth factor 1 on tree[1]"
    assert pixels(page, POINT)[0] > 0


def test_the_command_fails_with_the_solve_but_writes_the_page(tmp_path):
    done = run("report", EXAMPLE, "-o", tmp_path / "report.html", "--max-iterations", 1)
    assert done.returncode == 3
    assert "Did not converge after 1 " in (tmp_path / "report.html").read_text(encoding="utf-8")
    source = shutil.copy(EXAMPLE, tmp_path / "map.g2o")
    assert run("report", source, "-o", source).returncode == 2
    assert source.read_bytes() == EXAMPLE.read_bytes()
    assert "HTML page" in run("report", source, "-o", tmp_path / "report.pdf").stderr


def test_a_robust_report_lists_and_draws_what_was_rejected(visit, tmp_path):
    text = EXAMPLE.read_text() + "EDGE_SE2 20 400 1 0 0 400 0 0 400 0 10000\n"
    (tmp_path / "map.g2o").write_text(text)
    done = run("report", tmp_path / "map.g2o", "--robust", "-o", tmp_path / "report.html")
    assert done.returncode == 0
    page = visit()
    line = len(text.splitlines())
    assert f":{line}: EDGE_SE2 on pose[20], pose[400]" in page.inner_text("#rejected-factors")
    assert f":{line}:" not in page.inner_text("#worst-factors")
    assert pixels(page, REJECTED)[0] > 100


def test_names_stay_text(visit, tmp_path):
    graph = named_graph()
    graph.notes.append("<!--<script>\udcff")
    ft.plot.report(tmp_path / "report.html", graph, title="</title><img src=x>")
    page = visit()
    assert page.title() == "</title><img src=x>"
    assert "<!--<script>\\udcff" in page.inner_text(".facts")
    for part in ("#controls", "#worst-factors"):
        assert all(name in page.inner_text(part) for name in ODD_NAMES)
    page.click("#worst-factors button >> nth=0")
    assert name_at(page, *pixels(page, MARK)[1:]).startswith("</script><b>[0]")

    ft.plot.report(tmp_path / "report.html", named_net(), evidence={"$x$": "</script><b>"})
    page = visit()
    assert page.locator(".name").all_text_contents() == ODD_NAMES
    assert page.locator("#posteriors td:first-child").all_text_contents() == ODD_NAMES
    assert page.locator("script").count() == 2


def test_a_bayes_net_is_drawn_with_its_posteriors(visit, tmp_path):
    rng = np.random.default_rng(0)
    net = ft.discrete.BayesNet()
    for k in range(25):
        parents = rng.choice(k, min(k, rng.integers(3)), replace=False)
        net.add(f"v{k}", 2, rng.random((2,) * (len(parents) + 1)), parents, normalize=True)
    ft.discrete.write(tmp_path / "net.bif", net)
    done = run("report", tmp_path / "net.bif", "-e", "v24=1", "-o", tmp_path / "report.html")
    assert done.returncode == 0
    page = visit()
    marginals = net.infer({"v24": 1}).marginals
    shown = [float(text[:-1]) / 100 for text in page.locator(".share").all_text_contents()]
    assert np.allclose(shown, np.concatenate(list(marginals.values())), atol=6e-4)
    assert page.locator(".observed .name").all_text_contents() == ["v24"]

    boxes = page.locator(".box").evaluate_all("(all) => all.map((b) => b.getBoundingClientRect())")
    for a, b in itertools.combinations(boxes, 2):
        sides = ("right", "left"), ("bottom", "top")
        assert any(a[end] < b[start] or b[end] < a[start] for end, start in sides)
    arcs = page.locator("#arcs path").evaluate_all("(all) => all.map((p) => p.dataset.ends)")
    assert sorted(arcs) == sorted(f"{p[1:]} {k}" for k in range(25) for p in net.parents(k))
    for parent, child in (map(int, ends.split()) for ends in arcs):
        assert boxes[parent]["bottom"] < boxes[child]["top"]
    page.click("#posteriors button >> nth=7")
    assert page.locator(".node.lit .name").all_text_contents() == ["v7"]


def test_the_page_scrolls_past_the_map_and_marks_come_and_go(visit, tmp_path):
    graph = ft.Graph()
    graph.add(ft.between(x[0:5], x[1:6], [1, 0, 0.3], noise=UNIT))
    graph.fix(x[0])
    graph.set(tree[0], [0, 0.02])
    graph.add(ft.range(x[0], tree[0], 0.02, noise=UNIT))
    ft.plot.report(tmp_path / "report.html", graph)
    page = visit()
    page.hover("canvas")
    page.mouse.wheel(0, 100)
    page.wait_for_function("() => scrollY > 0")
    page.click("nav >> text=Diagnosis")
    assert page.url.endswith("#diagnosis")

    page.click("#diagnosis button")
    beside = pixels(page, MARK)[1:] + np.array([0, 10])  # where the pose is nearer
    assert name_at(page, *beside).startswith("tree[0]")
    page.click("#clear")
    assert pixels(page, MARK)[0] == 0
    assert name_at(page, *beside).startswith("x[0]")
    page.get_by_label("x (6)").uncheck()
    assert name_at(page, *beside).startswith("tree[0]")

    page.goto("about:blank")
    page.go_back()
    assert (pixels(page, PATH)[0] > 0) == page.get_by_label("x (6)").is_checked()
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(26, 26, 26)"


@pytest.mark.slow
@on_a_phone
def test_fingers_name_images_pan_in_space_and_scroll(visit, tmp_path):
    ft.write(tmp_path / "model", ft.simulate_bundle(3, 30).graph, format="colmap-text")
    ft.plot.report(tmp_path / "report.html", graph := ft.read(tmp_path / "model"))
    page = visit()
    page.locator("#viewer").scroll_into_view_if_needed()
    camera = "data.families.find(([name]) => name === 'pose')[1] - 1"
    place = f"Array.from(end.pixels.subarray(2 * ({camera}), 2 * ({camera}) + 2))"
    left, top = page.evaluate(place)
    page.tap("canvas", position={"x": left, "y": top})
    assert page.is_visible("#tip")
    assert page.inner_text("#tip").endswith(graph.source.model.images[-1].name.decode())
    assert pixels(page, PATH)[0] > 3 * 6 * 6 + 20  # more than the cameras' squares
    toward_points = f"dot(directions.subarray(3 * ({camera})), placeOf({camera}))"
    assert page.evaluate(toward_points) < 0

    scrolled = page.evaluate("scrollY")
    swipe(page, 2, 20, -60)
    pixels(page, PATH)
    assert np.allclose(page.evaluate(place), [left + 20, top - 60], atol=1)
    assert page.evaluate("scrollY") == scrolled
    swipe(page, 1, 0, -100)
    page.wait_for_function(f"() => scrollY > {scrolled}")


@pytest.mark.slow
@on_a_phone
def test_posteriors_fit_a_phone_and_impossible_evidence_gets_a_page(visit, tmp_path):
    net = ft.discrete.BayesNet()
    net.add(
        "a_variable_with_a_long_name", ["a_long_name_for_a_state", "b"], [1.234e-7, 1 - 1.234e-7]
    )
    net.add("never", ["no", "yes"], [1, 0])
    ft.plot.report(tmp_path / "report.html", net)
    page = visit()
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    line_counts = page.locator(".states b").evaluate_all(
        "(all) => all.map((b) => { const r = new Range(); r.selectNodeContents(b); "
        "return r.getClientRects().length; })"
    )
    assert line_counts == [1] * 4
    page.tap(".node >> nth=1")
    assert page.locator(".node.lit .name").all_text_contents() == ["never"]

    ft.discrete.write(tmp_path / "net.bif", net)
    done = run("report", tmp_path / "net.bif", "-e", "never=yes", "-o", tmp_path / "report.html")
    assert done.returncode == 1
    assert visit().inner_text("#outcome").startswith("There are no posteriors")


def test_a_cloud_lies_where_it_belongs_on_the_map(visit, tmp_path):
    graph = ft.Graph()
    graph.set(x[0], [5e5, 5e6, 0])
    graph.fix(x[0])
    graph.add(ft.between(x[0], x[1], [1, 0, 0], noise=UNIT))
    cloud = [[5e5 - 2, 5e6 + 1], [5e5 + 3, 5e6 - 1], [np.nan, 0]]
    ft.plot.report(tmp_path / "report.html", graph, cloud=cloud)
    page = visit()
    assert np.allclose(pixels(page, CLOUD)[1:], pixels(page, PATH)[1:], atol=2)
    shown = pixels(page, CLOUD)[0]
    page.get_by_label("cloud (2 of 3)").uncheck()
    assert pixels(page, CLOUD)[0] < shown / 2
    with pytest.raises(ft.ShapeError, match="cloud"):
        ft.plot.report(tmp_path / "report.html", graph, cloud=np.ones((3, 5)))


def test_a_fused_drive_has_a_report(visit, tmp_path):
    drives = pytest.importorskip("tests.fusion.drives")
    drive = drives.Car(1).drive(10)
    drive.fixes[7, 1] += 1e4
    path = drive.fusion().solve()
    assert np.flatnonzero(np.linalg.norm(path.fixes.errors, axis=1) > 2).tolist() == [7]
    np.testing.assert_allclose(path.fixes.positions, drive.fixes[:, 1:4], atol=1e-6)
    path.write(tmp_path / "report.html")
    page = visit()
    assert "gnss: used 18, false 1" in page.inner_text(".facts")
    assert page.evaluate("[...document.images].map((i) => i.naturalWidth > 0)") == [True, True]
    assert all(pixels(page, colour)[0] > 0 for colour in (PATH, POINT, REJECTED))
    assert name_at(page, *pixels(page, REJECTED)[1:]).startswith("path[3")
