"""Simulated visual-inertial odometry: a stereo camera and an IMU in a fixed-lag smoother.

Usage: python examples/visual_inertial.py [SECONDS]
"""

import sys

import numpy as np

import factree as ft

IMU = ft.Imu(  # the noise of EuRoC's
    accelerometer_noise_density=2e-3,
    gyroscope_noise_density=1.7e-4,
    accelerometer_random_walk=3e-3,
    gyroscope_random_walk=1.9e-5,
    gravity=[0, 0, -9.81],
)
CAMERA = ft.StereoCamera([450.0, 450.0, 376.0, 240.0, 0.2])
IMAGE_SIZE = 752, 480
FORWARD = ft.SO3.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # the lens along the body's x
CAMERA_MOUNTING = ft.SE3.from_parts(translation=[0.1, 0.05, 0.0], rotation=FORWARD)
PIXEL_SIGMA = 0.5
START_SIGMAS = np.array([1e-3] * 6 + [0.05] * 3 + [0.05] * 3 + [0.01] * 3)  # pose, velocity, bias

x, v, b = ft.Variables("x", ft.SE3), ft.Variables("v", ft.Vec3), ft.Variables("b", ft.Vec(6))
point = ft.Variables("point", ft.Vec3)


@ft.factor
def view(body: ft.SE3, place: ft.Vec3, pixel: ft.Vec3):
    return ft.stereo_projection.function(body @ CAMERA_MOUNTING, CAMERA, place, pixel)


def photograph(body, wall, random):
    """Which points are in view, and their pixels: left u, right u, and v."""
    seen = (body @ CAMERA_MOUNTING).inverse() @ wall
    ahead = np.flatnonzero(seen[:, 2] > 0.5)
    pixels = CAMERA.project(seen[ahead]) + random.normal(0, PIXEL_SIGMA, (len(ahead), 3))
    inside = ((pixels[:, ::2] > 0) & (pixels[:, ::2] < IMAGE_SIZE)).all(axis=1)
    return ahead[inside], pixels[inside]


def fly(seconds, seed=0, lag=1.0, point_count=200, samples_a_frame=20):
    """Yields the smoother after each frame, with the true pose, velocity and bias."""
    random = np.random.default_rng([seed, 1])
    start_error = random.normal(0, START_SIGMAS)
    run = ft.simulate_imu(IMU, seconds, bias=start_error[9:], seed=seed)
    angles = random.uniform(0, 2 * np.pi, point_count)
    heights = random.uniform(-2, 2, point_count)
    wall = np.column_stack([8 * np.cos(angles), 8 * np.sin(angles), heights])

    smoother = ft.Smoother(lag_seconds=lag)
    stream = IMU.stream(run.times[0])
    pose = run.poses[0].retract(start_error[:6])
    velocity = run.velocities[0] + start_error[6:9]
    bias = np.zeros(6)
    pushed = 0
    tracks = {}
    track_count = 0
    for k, sample in enumerate(range(0, len(run.times), samples_a_frame)):
        new = slice(pushed, sample + 1)
        pushed = sample + 1
        time = run.times[sample]
        stream.push(
            run.times[new], accelerometer=run.accelerometer[new], gyroscope=run.gyroscope[new]
        )
        if k == 0:
            smoother.add(ft.prior(x[0], pose, noise=ft.Noise.sigma(START_SIGMAS[:6])))
            smoother.add(ft.prior(v[0], velocity, noise=ft.Noise.sigma(START_SIGMAS[6:9])))
            smoother.add(ft.prior(b[0], bias, noise=ft.Noise.sigma(START_SIGMAS[9:])))
        else:
            motion = stream.take(time, bias=bias)
            pose, velocity = motion.predict(pose, velocity)
            smoother.add(motion.factors(x[k - 1], v[k - 1], x[k], v[k], b[k - 1]))
            smoother.add(motion.bias_walk(b[k - 1], b[k]))
        for variable, value in ((x[k], pose), (v[k], velocity), (b[k], bias)):
            smoother.set(variable, value, time=time)

        # A point leaves the window with the frame that first saw it, and is then a new one.
        in_view, pixels = photograph(run.poses[sample], wall, random)
        tracks = {n: track for n, track in tracks.items() if point[track] in smoother}
        for n, pixel in zip(in_view.tolist(), pixels, strict=True):
            if n not in tracks:
                tracks[n] = track_count
                track_count = track_count + 1
                place = pose @ CAMERA_MOUNTING @ CAMERA.unproject(pixel)
                smoother.set(point[tracks[n]], place, time=time)
        labels = [tracks[n] for n in in_view.tolist()]
        smoother.add(view(x[k], point[labels], pixels, noise=ft.Noise.sigma(PIXEL_SIGMA)))
        smoother.update()
        pose = smoother[x[k]]
        velocity = smoother[v[k]]
        bias = smoother[b[k]]
        yield smoother, k, (run.poses[sample], run.velocities[sample], run.biases[sample])


def state_error(estimate, k, truth):
    """The error of a state, and its normalised square, which should be 15 on average."""
    pose, velocity, bias = truth
    parts = estimate[x[k]].local(pose), velocity - estimate[v[k]], bias - estimate[b[k]]
    error = np.concatenate(parts)
    return error, error @ np.linalg.solve(estimate.joint_covariance(x[k], v[k], b[k]), error)


def main(seconds=30.0):
    errors, squares = zip(*(state_error(*frame) for frame in fly(float(seconds))), strict=True)
    drift = np.linalg.norm(errors[-1][:3])
    print(f"after {len(errors)} frames the position is off by {drift:.3f} m")
    print(f"the normalised squared error of the 15 states averages {np.mean(squares):.1f}")
    return drift, np.mean(squares)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) <= 2 else sys.exit(__doc__)
