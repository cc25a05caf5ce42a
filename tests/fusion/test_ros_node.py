"""The ROS 2 example, on a mock of rclpy that plays a bag."""

import dataclasses
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.places import ROOT

pytest.importorskip("rosbags")
pytest.importorskip("pymap3d")

from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from tests.fusion.drives import EPOCH, Car, rms, slope, write_bag

STORE = get_typestore(Stores.ROS2_HUMBLE)
TOPICS = {"/imu": "imu/data", "/fix": "fix", "/odom": "odom"}


def message_class(kind):
    """As in ROS, a call with no arguments gives a message of zeros."""

    def make():
        return STORE.deserialize_cdr(b"\0\1\0\0" + 2 * b"\0\0\0\0" + blank, kind)

    blank = 2 * b"\1\0\0\0\0\0\0\0" + bytes(8 * (7 + 36 + 6 + 36))  # two empty strings, and doubles
    make.kind = kind
    return make


class Node:
    def __init__(self, name):
        self.callbacks = {}
        self.published = []

    def create_subscription(self, kind, topic, callback, profile):
        self.callbacks[topic, kind.kind] = callback

    def create_publisher(self, kind, topic, depth):
        def publish(message):
            assert set(vars(message)) == {field.name for field in dataclasses.fields(message)}
            message.pose.covariance = np.array(message.pose.covariance)
            raw = STORE.serialize_cdr(message, kind.kind)
            self.published.append(STORE.deserialize_cdr(raw, kind.kind))

        return SimpleNamespace(publish=publish)

    def create_timer(self, period, callback):
        self.tick = callback


def stamp_of(message):
    return message.header.stamp.sec - EPOCH + 1e-9 * message.header.stamp.nanosec


def test_the_node_publishes_the_drive(tmp_path, monkeypatch):
    car = Car(2)
    drive = car.drive(12, imu_rate=25, sigma=0.1)
    drive.fixes[9, 4] = -1  # no fix
    with AnyReader([write_bag(tmp_path / "drive", drive)]) as reader:
        played = [
            (TOPICS[own.topic], reader.deserialize(raw, own.msgtype))
            for own, _, raw in reader.messages()
            if own.topic in TOPICS
        ]
    played.sort(key=lambda item: stamp_of(item[1]) + 0.4 * (item[0] == "fix"))
    published = []
    shutdowns = []

    def spin(node):
        for count, (topic, message) in enumerate(played):
            node.callbacks[topic, message.__msgtype__](message)
            if count % 20 == 0:
                node.tick()
                node.tick()
        published.extend(node.published)
        raise KeyboardInterrupt

    modules = {
        "rclpy": {"init": lambda: None, "spin": spin, "try_shutdown": lambda: shutdowns.append(1)},
        "rclpy.node": {"Node": Node},
        "rclpy.qos": {"QoSProfile": dict, "ReliabilityPolicy": SimpleNamespace(BEST_EFFORT=2)},
        "nav_msgs.msg": {"Odometry": message_class("nav_msgs/msg/Odometry")},
        "sensor_msgs.msg": {
            name: message_class(f"sensor_msgs/msg/{name}") for name in ("Imu", "NavSatFix")
        },
    }
    for name, content in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**content))
    runpy.run_path(str(ROOT / "examples/ros2_node.py"), run_name="__main__")

    assert shutdowns == [1]
    assert (np.diff(list(map(stamp_of, published))) > 0).all()
    late = [message for message in published if stamp_of(message) > 6]
    assert len(late) > 10
    assert {message.header.frame_id for message in late} == {"map"}
    times = np.array(list(map(stamp_of, late)))
    places = np.array([dataclasses.astuple(message.pose.pose.position)[:3] for message in late])
    assert rms(places - (car.position(times) - drive.fixes[0, 1:4])) < 0.6
    speeds = [message.twist.twist.linear.x for message in late]
    truth = np.linalg.norm(slope(car.position, times), axis=1)
    np.testing.assert_allclose(speeds, truth, atol=0.4)
    assert 0 < late[-1].pose.covariance[0] < 1
