"""What the tests of the smoother share."""

import numpy as np

import factree as ft

x = ft.Variables("x", ft.SE2)
point = ft.Variables("point", ft.Vec2)
state = ft.Variables("state", ft.Vec3)
s = ft.Variables("s", ft.Scalar)
STEP = ft.SE2.from_xytheta([1, 0, 0.2])
ODOMETRY = ft.Noise.sigma([0.1, 0.1, 0.05])
EXACT = {"relinearize_threshold": 0, "propagate_threshold": 0, "max_iterations": 100}
SOLVERS = ["cholesky", "qr"]


def close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def drive(smoother, first, end, **stamp):
    for k in range(first, end):
        smoother.set(x[k], smoother[x[k - 1]] @ STEP if k else ft.SE2.identity(), **stamp)
        smoother.add(
            ft.between(x[k - 1], x[k], STEP, noise=ODOMETRY)
            if k
            else ft.prior(x[0], [0, 0, 0], noise=ODOMETRY)
        )
        if k > 3 and k % 3 == 0:
            smoother.add(
                ft.between(x[k - 3], x[k], [2.9, 0.6, 0.5], noise=ODOMETRY, loss=ft.Huber(2))
            )
        smoother.update()
    return smoother
