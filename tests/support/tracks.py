"""Feature tracks, real and simulated, and a smoother that is fed with them frame by frame."""

from typing import Any, NamedTuple

import numpy as np

import factree as ft
from examples.visual_inertial import IMU, START_SIGMAS, b, point, v, x
from tests.support.places import DATA

KITTI = DATA / "landmarks" / "VO_stereo_factors_large.txt.gz"
LAG = 10
IMAGE_SIZE = 752, 480
SAMPLES_A_FRAME = 20


class Frame(NamedTuple):
    labels: np.ndarray
    pixels: np.ndarray
    is_new: np.ndarray
    new_places: np.ndarray  # guesses, in the camera's frame
    motion: Any  # from the frame before: a preintegration, or a guess of the relative pose


class Scene(NamedTuple):
    camera: Any
    pixel_sigma: float
    frames: list[Frame]
    start: tuple  # a pose, and with an IMU a velocity and a bias
    loss: Any = None

    @property
    def is_stereo(self):
        return isinstance(self.camera, ft.StereoCamera)

    @property
    def is_inertial(self):
        return len(self.start) > 1


def kitti():
    fx, fy, _, cx, cy, baseline = np.loadtxt(KITTI.with_name("VO_calibration.txt"))
    matrices = np.loadtxt(KITTI.with_name("VO_camera_poses_large.txt"))[:, 1:].reshape(-1, 4, 4)
    left, _, right = np.linalg.svd(matrices[:, :3, :3])  # they have six digits
    poses = ft.SE3.from_parts(
        translation=matrices[:, :3, 3], rotation=ft.SO3.from_matrix(left @ right)
    )
    rows = np.loadtxt(KITTI)
    frames = []
    for k in range(len(poses)):
        own = rows[rows[:, 0] == k + 1]
        is_new = ~np.isin(own[:, 1], rows[rows[:, 0] <= k, 1])
        motion = poses[k - 1].inverse() @ poses[k]
        frames.append(Frame(own[:, 1].astype(int), own[:, 2:5], is_new, own[is_new, 5:], motion))
    return Scene(ft.StereoCamera([fx, fy, cx, cy, baseline]), 1.0, frames, (poses[0],))


def simulated(*, is_stereo, track_count, frame_count, survival=0.8, seed=0):
    """A flight under points 4 to 20 m away. A track goes on to the next frame with that chance."""
    rng = np.random.default_rng(seed)
    pinhole = ft.PinholeCamera([450.0, 450.0, 376.0, 240.0])
    camera = ft.StereoCamera([450.0, 450.0, 376.0, 240.0, 0.2]) if is_stereo else pinhole
    pixel_sigma = 0.5
    run = ft.simulate_imu(IMU, frame_count * SAMPLES_A_FRAME / 200, seed=seed)
    motions = IMU.preintegrate(
        run.times,
        accelerometer=run.accelerometer,
        gyroscope=run.gyroscope,
        keyframes=run.times[::SAMPLES_A_FRAME],
    )
    places = np.empty((0, 3))
    labels = np.empty(0, int)
    frames = []
    for k, pose in enumerate(run.poses[::SAMPLES_A_FRAME][:frame_count]):
        pixels = pinhole.project(pose.inverse() @ places)
        stays = ((pixels > 0) & (pixels < IMAGE_SIZE)).all(axis=1)
        stays &= rng.random(len(places)) < survival
        count = track_count - stays.sum()
        rays = np.c_[(rng.random((count, 2)) - 0.5) * IMAGE_SIZE / 450, np.ones(count)]
        places = np.r_[places[stays], pose @ (rays * rng.uniform(4, 20, (count, 1)))]
        labels = np.r_[labels[stays], k * track_count + np.arange(count)]
        is_new = labels >= k * track_count
        pixels = rng.normal(camera.project(pose.inverse() @ places), pixel_sigma)
        if is_stereo:
            guesses = camera.unproject(pixels[is_new])
        else:  # a typical depth
            guesses = 10 * np.c_[(pixels[is_new] - [376, 240]) / 450, np.ones(count)]
        frames.append(Frame(labels, pixels, is_new, guesses, motions[k - 1]))
    return Scene(camera, pixel_sigma, frames, (run.poses[0], run.velocities[0], np.zeros(6)))


def with_mismatches(scene, share, seed=0):
    """That share of the tracked features jumps by some tens of pixels."""
    rng = np.random.default_rng(seed)
    frames = []
    for frame in scene.frames:
        is_false = (rng.random(len(frame.labels)) < share) & ~frame.is_new
        jumps = rng.normal(0, 30, (len(is_false), 2))[:, [0, 0, 1] if scene.is_stereo else [0, 1]]
        frames.append(frame._replace(pixels=frame.pixels + jumps * is_false[:, np.newaxis]))
    return scene._replace(frames=frames, loss=ft.Huber(2.0))


def enter(target, scene, k, before):
    """Give a frame to a smoother or a graph. `before` has the last frame's estimates."""
    frame = scene.frames[k]
    if k == 0:
        state = scene.start
        for family, value, sigmas in zip(
            (x, v, b), state, np.split(START_SIGMAS, [6, 9]), strict=False
        ):
            target.add(ft.prior(family[0], value, noise=ft.Noise.sigma(sigmas)))
    elif scene.is_inertial:
        state = *frame.motion.predict(*before), before[2]
        target.add(frame.motion.factors(x[k - 1], v[k - 1], x[k], v[k], b[k - 1]))
        target.add(frame.motion.bias_walk(b[k - 1], b[k]))
    else:
        state = (before[0] @ frame.motion,)
    for family, value in zip((x, v, b), state, strict=False):
        target.set(family[k], value)
    target.set(point[frame.labels[frame.is_new]], state[0] @ frame.new_places)
    sight = ft.stereo_projection if scene.is_stereo else ft.projection
    noise = ft.Noise.sigma(scene.pixel_sigma)
    target.add(
        sight(x[k], scene.camera, point[frame.labels], frame.pixels, noise=noise, loss=scene.loss)
    )


def track(smoother, scene):
    """Yields the newest pose, and with an IMU the velocity and bias, after each frame."""
    state = None
    for k, frame in enumerate(scene.frames):
        enter(smoother, scene, k, state)
        smoother.keep(point[frame.labels[~frame.is_new]])
        smoother.update()
        state = [smoother[family[k]] for family in (x, v, b)[: len(scene.start)]]
        yield state


def batch_solution(scene, states):
    """Of the whole run, from the states that `track` gave."""
    graph = ft.Graph()
    for k in range(len(states)):
        enter(graph, scene, k, states[k - 1])
    return ft.solve(graph, tolerance=1e-9)
