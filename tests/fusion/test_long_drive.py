"""The selected inverse keeps its digits along a chain of thousands of turning states."""

import numpy as np
import pytest

from factree.linear.inverse import SelectedInverse

pytest.importorskip("rosbags")
pytest.importorskip("pymap3d")

from tests.fusion.drives import Car


def test_the_selected_inverse_agrees_with_solves_along_the_chain(monkeypatch):
    drive = Car(0).drive(900, imu_rate=20)
    drive.odometry = None
    drive.fixes = drive.fixes[::10]
    path = drive.fusion().solve()
    found = []
    blocks = SelectedInverse.blocks

    def recorded(*arguments):
        found.append(blocks(*arguments))
        return found[-1]

    monkeypatch.setattr(SelectedInverse, "blocks", recorded)
    # If they disagreed, each pose's covariance would be found again by a solve.
    checked = np.trace(path.covariances, axis1=1, axis2=2)
    np.testing.assert_allclose(np.trace(found[-1], axis1=1, axis2=2), checked, rtol=1e-6)
