"""GTSAM's fixed-lag smoothers on feature tracks. Only `update` is timed.

Its guesses are our own estimates. An IMU is stood in for by a relative pose, which is less work.
"""

import time

import gtsam
import gtsam_unstable
import numpy as np
from gtsam.symbol_shorthand import L, X

from tests.support.tracks import LAG

SET_UPS = "smart factors", "points", "points, batch"


class _Camera:
    def __init__(self, scene):
        fx, fy, cx, cy, *baseline = scene.camera.params
        self.is_stereo = scene.is_stereo
        model = gtsam.Cal3_S2Stereo if baseline else gtsam.Cal3_S2
        self.calibration = model(fx, fy, 0, cx, cy, *baseline)
        self.noise = gtsam.noiseModel.Isotropic.Sigma(2 + self.is_stereo, scene.pixel_sigma)
        self.robust_noise = self.noise
        if scene.loss:
            huber = gtsam.noiseModel.mEstimator.Huber.Create(scene.loss.scale.item())
            self.robust_noise = gtsam.noiseModel.Robust.Create(huber, self.noise)

    def projection(self, pixel, frame, label):
        keys = X(frame), L(label)
        if self.is_stereo:
            measured = gtsam.StereoPoint2(*pixel)
            return gtsam.GenericStereoFactor3D(measured, self.robust_noise, *keys, self.calibration)
        return gtsam.GenericProjectionFactorCal3_S2(
            pixel, self.robust_noise, *keys, self.calibration
        )

    def smart_factor(self, views):
        """It takes no loss."""
        params = gtsam.SmartProjectionParams()
        params.setDegeneracyMode(gtsam.DegeneracyMode.ZERO_ON_DEGENERACY)
        if self.is_stereo:
            factor = gtsam_unstable.SmartStereoProjectionPoseFactor(self.noise, params)
            for frame, pixel in views:
                factor.add(gtsam.StereoPoint2(*pixel), X(frame), self.calibration)
            return factor
        factor = gtsam.SmartProjectionPoseFactorCal3_S2(self.noise, self.calibration, params)
        for frame, pixel in views:
            factor.add(pixel, X(frame))
        return factor


def _pose(pose):
    return gtsam.Pose3(pose.to_matrix())


def update_seconds(scene, states, set_up, most_seconds):
    """Of each frame. It stops early once the window is full and an update takes over the limit."""
    camera = _Camera(scene)
    kind = gtsam.BatchFixedLagSmoother if "batch" in set_up else gtsam.IncrementalFixedLagSmoother
    smoother = kind(LAG - 0.5)
    tight = gtsam.noiseModel.Isotropic.Sigma(6, 1e-3)
    views = {}  # of each track
    guesses = {}
    indices = {}  # of each track's smart factor
    seconds = []
    for k, frame in enumerate(scene.frames):
        graph = gtsam.NonlinearFactorGraph()
        values = gtsam.Values()
        values.insert(X(k), _pose(states[k][0]))
        stamps = {X(k): float(k)}
        removed = []
        renewed = []
        places = states[k][0] @ frame.new_places
        guesses.update(zip(frame.labels[frame.is_new].tolist(), places, strict=True))
        for label, pixel in zip(frame.labels.tolist(), frame.pixels, strict=True):
            own = views.setdefault(label, [])
            if set_up == "smart factors" and own and own[0][0] <= k - LAG:  # it is marginalised
                own.clear()
                indices.pop(label, None)
            own.append((k, pixel))
            if len(own) < 2:
                continue
            if set_up == "smart factors":
                removed += [indices[label]] if label in indices else []
                renewed.append(label)
                graph.add(camera.smart_factor(own))
                continue
            stamps[L(label)] = float(k)
            if len(own) == 2:
                values.insert(L(label), np.array(guesses[label]))
            for seen_from, seen in own if len(own) == 2 else own[-1:]:
                graph.add(camera.projection(seen, seen_from, label))
        if k == 0:
            graph.add(gtsam.PriorFactorPose3(X(0), _pose(states[0][0]), tight))
        elif scene.is_inertial:
            motion = _pose(states[k - 1][0].inverse() @ states[k][0])
            graph.add(gtsam.BetweenFactorPose3(X(k - 1), X(k), motion, tight))
        began = time.perf_counter()
        smoother.update(graph, values, stamps, removed)
        smoother.calculateEstimatePose3(X(k))
        seconds.append(time.perf_counter() - began)
        if renewed:
            new_indices = smoother.getISAM2Result().getNewFactorsIndices()
            indices.update(zip(renewed, new_indices, strict=False))
        if k >= LAG and seconds[-1] > most_seconds:
            break
    return seconds
