"""Draws the manual's pictures. `python dev.py pictures` runs it, and needs Graphviz's `dot`.

Each page's examples are run, so a picture shows the result of the code beside it. An example
either saves its picture itself, or leaves its results to a function here. The chart of the speed
is drawn from the tables of the benchmarks.
"""

import contextlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib import pyplot as plt
from PIL import Image

import factree as ft

DOCS = Path(__file__).resolve().parent
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PICTURE = re.compile(r"\]\(\.\./images/([\w-]+\.png)\)")
BLUE = "#1f5fa8"
GREY = "#999999"

# The label in the chart: the heading above the table, its column of ratios, and which rows count.
COMPARISONS = {
    "pose graphs\nfastest of Ceres, g2o, GTSAM": ("Standard graphs", "against the fastest", ""),
    "bundle adjustment\nCeres's best Schur solver": ("Against Ceres", "speed-up", "(?!simulated)"),
    "pose by pose\nGTSAM's iSAM2": ("Against iSAM2", "total, s", ""),
    "IMU and GPS in batch\nGTSAM": ("Inertial fusion", "ratio", "batch fusion"),
    "Bayes nets\npyAgrum's better engine": ("Against pyAgrum", "gain", ""),
}


def ratios(heading, column, row_pattern):
    """The figures such as "4.8x" in a column of the first table under a heading."""
    page = (DOCS / "design" / "benchmarks.md").read_text(encoding="utf-8")
    section = page[page.index(f"# {heading}\n") :]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    cells = [row[header.index(column)] for row in rows if re.match(row_pattern, row[0])]
    return [float(ratio) for ratio in re.findall(r"([\d.]+)x", " ".join(cells))]


def draw_speed(path):
    figure, ax = plt.subplots(figsize=(8.5, 3), layout="constrained")
    labels = []
    for row, (label, source) in enumerate(COMPARISONS.items()):
        measured = ratios(*source)
        mean = geometric_mean(measured)
        ax.barh(row, mean - 1, left=1, height=0.6, color="#b9d3ee")
        ax.plot(measured, [row] * len(measured), "o", color=BLUE, markersize=4)
        ax.text(90, row, f"{mean:.1f}x", ha="right", va="center", weight="bold")
        labels.append(label.replace("\n", "\nagainst "))
    ax.set(xscale="log", xlim=(1, 95), ylim=(len(labels) - 0.5, -0.5))
    ax.set_xlabel("times as fast, on two cores (dots: data sets; bars: geometric means)")
    ax.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    ax.set_yticks(range(len(labels)), labels, fontsize=9)
    ax.minorticks_off()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def draw_fit(path, *, t, y, ringing, graph, fit, model, **_):
    figure, ax = plt.subplots(figsize=(7, 2.8), layout="constrained")
    ax.plot(t, y, ".", color="black", markersize=3, label="samples (the glitch is off the scale)")
    ax.plot(t, ringing.function(graph[model], t, 0), "--", color=GREY, label="guess")
    ax.plot(t, ringing.function(fit[model], t, 0), color=BLUE, label="fit")
    ax.set(xlabel="t", ylabel="y", ylim=(-1.6, 2.3))
    ax.legend()
    figure.savefig(path, dpi=80)


def draw_flight(path, *, run, keyframes, solution, x, v, **_):
    figure, (above, speeds) = plt.subplots(1, 2, figsize=(8.5, 3), layout="constrained")
    ids = np.arange(len(keyframes))
    above.plot(*run.poses.translation[:, :2].T, color=GREY, label="true")
    above.plot(*solution[x[ids]].translation[:, :2].T, ".", color=BLUE, label="estimated")
    above.set(xlabel="x, m", ylabel="y, m")
    above.axis("equal")
    above.legend()
    speeds.plot(run.times, run.velocities, color=GREY)
    speeds.plot(keyframes, solution[v[ids]], ".", color=BLUE)
    speeds.set(xlabel="time, s", ylabel="velocity along each axis, m/s")
    figure.savefig(path, dpi=80)


def draw_calibration(path, *, pixels, calibration, lens, **_):
    figure, (seen, bent) = plt.subplots(1, 2, figsize=(8.5, 3.2), layout="constrained")
    camera = calibration[lens[0]]
    grid = np.mgrid[20:640:50, 15:480:50].reshape(2, -1).T.astype(float)
    undistorted = ft.PinholeCamera(camera.params[:4]).project(camera.unproject(grid))
    seen.plot(*pixels.T, ".", color=BLUE, markersize=2)
    bent.quiver(*undistorted.T, *(grid - undistorted).T, angles="xy", color=BLUE)
    for ax, title in ((seen, "corners in all photographs"), (bent, "distortion, exaggerated")):
        ax.set(title=title, xlim=(0, 640), ylim=(480, 0), aspect="equal")
    figure.savefig(path, dpi=80)


def draw_clock(path, *, trajectory, gyro_stamps, gyro, solution, mounting, offset, **_):
    figure, axes = plt.subplots(1, 2, figsize=(8.5, 2.8), layout="constrained", sharey=True)
    samples = {
        "as recorded": (gyro_stamps, gyro),
        "calibrated": (gyro_stamps + solution[offset], solution[mounting] @ gyro),
    }
    for ax, (title, (times, rates)) in zip(axes, samples.items(), strict=True):
        ax.plot(times, trajectory.velocity(times)[:, 2], color=GREY, label="spline")
        ax.plot(times[::4], rates[::4, 2], ".", color=BLUE, markersize=3, label="gyroscope")
        ax.set(title=title, xlabel="time, s", xlim=(0.3, 2.3))
    axes[0].set_ylabel("turn rate about z, rad/s")
    axes[1].legend()
    figure.savefig(path, dpi=80)


def draw_alignment(path, *, points, targets, pose, **_):
    figure, axes = plt.subplots(1, 2, figsize=(8.5, 2.8), layout="constrained", sharey=True)
    for ax, title, moved in zip(axes, ("before", "after"), (points, pose @ points), strict=True):
        for cloud, color in ((targets, GREY), (moved, BLUE)):
            ax.plot(*cloud[abs(cloud[:, 1]) < 0.3, ::2].T, ".", color=color, markersize=3)
        ax.set(title=title, xlabel="x", ylabel="z")
    figure.savefig(path, dpi=80)


def draw_grids(path, *, image, pixels, patch, guess, aligned, distance, scan, smoother, x, **_):
    figure, (*errors, room) = plt.subplots(1, 3, figsize=(9, 2.7), layout="constrained")
    for ax, title, motion in zip(errors, ("before", "after"), (guess, aligned), strict=True):
        error = (image(motion @ pixels) - patch).reshape(pixels[-1] + 1)
        ax.imshow(error, cmap="RdBu", vmin=-60, vmax=60)
        ax.set(title=f"error of intensity, {title}", xticks=[], yticks=[])
    room.imshow(distance.T, cmap="Greys", origin="lower", extent=(-5, 5, -4, 4), vmax=6)
    room.plot(*scan.T, ".", color="#d95f02", markersize=2)
    room.plot(*(smoother[x[0]] @ scan).T, ".", color=BLUE, markersize=2)
    room.set(title="scan before (orange) and after", xlim=(-4, 4.5), ylim=(-3.1, 3.1))
    figure.savefig(path, dpi=80)


def draw_merge(path, *, graph, solution, closures, x, **_):
    figure, axes = plt.subplots(1, 2, figsize=(8.5, 3), layout="constrained")
    poses = graph.keys(x)
    colors = np.where(solution.is_rejected(closures), "#e8a0a0", "black")
    for ax, title, values in zip(axes, ("own frames", "merged"), (graph, solution), strict=True):
        ends = np.stack([values[keys].translation for keys in graph.keys_of(closures)], axis=2)
        for line, color in zip(ends, colors, strict=True):
            ax.plot(*line, ".-", color=color, linewidth=0.6, markersize=3, zorder=3)
        for own, color in ((poses.ids < 1000, BLUE), (poses.ids >= 1000, "#d95f02")):
            ax.plot(*values[poses[own]].translation.T, color=color)
        ax.set(title=f"{title} (false closures in pink)", aspect="equal", adjustable="datalim")
    figure.savefig(path, dpi=80)


def draw_populations(path, *, prey, times, starts, counted, graph, fit, rates, **_):
    figure, axes = plt.subplots(1, 2, figsize=(8.5, 2.8), layout="constrained", sharey=True)
    fine = np.linspace(0, 12, 200)
    guessed, fitted = (prey(np.tile(own[rates], (2, 1)), starts, fine) for own in (graph, fit))
    for k, ax in enumerate(axes):
        ax.plot(times, counted[k], ".", color="black", label="counted")
        ax.plot(fine, guessed[k], "--", color=GREY, label="guess")
        ax.plot(fine, fitted[k], color=BLUE, label="fit")
        ax.set(xlabel="time")
    axes[0].set_ylabel("prey")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=80)


def draw_many(path, *, targets, angles, misses, joints_of, **_):
    figure, ax = plt.subplots(figsize=(7, 3.6), layout="constrained")
    is_reached = misses < 1e-6
    is_too_far = np.linalg.norm(targets, axis=1) > 3
    for chosen, color, label in (
        (is_reached, "#b9d3ee", "reached"),
        (~is_reached & ~is_too_far, "#d95f02", "held back by the limits"),
        (is_too_far, GREY, "too far"),
    ):
        ax.plot(*targets[chosen].T, ".", color=color, markersize=2, label=label)
    for target in ([2.4, 0.6], [-0.6, 2.0], [0.9, 0.5]):
        nearest = np.linalg.norm(targets - target, axis=1).argmin()
        ax.plot(*np.array([[0, 0], *joints_of(angles[nearest])]).T, "o-", color="black")
    ax.set(aspect="equal")
    figure.legend(loc="outside upper center", ncols=3, markerscale=5, frameon=False)
    figure.savefig(path, dpi=80)


def draw_limits(path, *, distance_from_centre, true_lens, radii, seen, free, limited, lens, **_):
    figure, ax = plt.subplots(figsize=(7, 3), layout="constrained")
    fine = np.linspace(0, 1, 200)
    for label, numbers, style in [
        ("true", true_lens, {"color": GREY}),
        ("free fit", free[lens], {"color": "#d95f02", "linestyle": "--"}),
        ("fit with limits", limited[lens], {"color": BLUE}),
    ]:
        ax.plot(fine, distance_from_centre.function(numbers, fine, 0), label=label, **style)
    ax.plot(radii, seen, ".", color="black", markersize=3, label="corners of the target")
    ax.set(xlabel="radius before distortion", ylabel="pixels from the centre", ylim=(0, 480))
    ax.legend()
    figure.savefig(path, dpi=80)


def draw_plan(path, *, graph, solution, s, u, k, touches, **_):
    figure, (above, controls) = plt.subplots(
        1, 2, figsize=(9, 2.6), layout="constrained", width_ratios=(3, 2)
    )
    above.add_patch(plt.Circle((5, 0.3), 1, color="#dddddd"))
    above.plot(*graph[s[0:51]][:, :2].T, "--", color=GREY, label="guess")
    above.plot(*solution[s[0:51]][:, :2].T, ".-", color=BLUE, label="plan")
    above.plot(*solution[s[1:50]][touches, :2].T, "o", color="#d95f02", label="active")
    above.set(xlabel="x, m", ylabel="y, m", aspect="equal", ylim=(-1.5, 2))
    above.legend(loc="upper right")
    controls.plot(0.2 * k, solution[u[k]], label=["acceleration, m/s²", "steering, rad"])
    controls.set(xlabel="time, s")
    controls.legend()
    figure.savefig(path, dpi=80)


def render_dot(path, *, text, **_):
    subprocess.run(["dot", "-Tpng", "-Gdpi=80", "-o", path], input=text, text=True, check=True)


def draw_garden(path, *, net, posterior, **_):
    render_dot(path, text=ft.plot.dot(net, given={"wet": "yes"}, posterior=posterior))


DRAWERS = {
    "calibration.png": draw_calibration,
    "clock.png": draw_clock,
    "fit.png": draw_fit,
    "flight.png": draw_flight,
    "garden.png": draw_garden,
    "gicp.png": draw_alignment,
    "grids.png": draw_grids,
    "merge.png": draw_merge,
    "many.png": draw_many,
    "limits.png": draw_limits,
    "paths.png": render_dot,
    "plan.png": draw_plan,
    "populations.png": draw_populations,
}


def draw_for_page(page):
    """Run the examples in the working folder, up to the last picture."""
    text = page.read_text(encoding="utf-8")
    names = {"__name__": "manual"}
    done = 0
    for picture in PICTURE.finditer(text):
        for block in PYTHON_BLOCK.findall(text[done : picture.start()]):
            exec(compile(block, str(page), "exec"), names)
        done = picture.end()
        if picture[1] in DRAWERS:
            DRAWERS[picture[1]](picture[1], **names)


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(DOCS.parent / "examples", "examples")
        draw_speed("speed.png")
        for page in [*DOCS.glob("tutorials/*.md"), *DOCS.glob("how-to/*.md")]:
            draw_for_page(page)
        for path in Path().glob("*.png"):
            with Image.open(path) as picture:  # A palette makes the file a third of the size.
                reduced = picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
            reduced.save(DOCS / "images" / path.name, optimize=True)


if __name__ == "__main__":
    main()
