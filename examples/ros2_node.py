"""A ROS 2 node that fuses an IMU, GNSS and wheel odometry, and publishes the vehicle's state.

It listens to imu/data, fix and odom, of which it needs two, and publishes odometry/fused.
Usage: python examples/ros2_node.py --ros-args -r imu/data:=/my_imu
"""

from operator import attrgetter

import numpy as np
import rclpy
from nav_msgs.msg import Odometry
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Imu, NavSatFix

import factree as ft

# Deep enough for what arrives while the fusion solves its latest seconds again.
SENSOR_QUEUE = QoSProfile(depth=1000, reliability=ReliabilityPolicy.BEST_EFFORT)
PERIOD = 0.05  # s

xyz = attrgetter("x", "y", "z")


def seconds(message):
    return message.header.stamp.sec + 1e-9 * message.header.stamp.nanosec


def sigmas(variances):
    """A negative variance marks one that is unknown."""
    return np.sqrt(np.fmax(variances, 0))


def fill(field, values):
    for axis, value in zip("xyzw", values.tolist(), strict=False):
        setattr(field, axis, value)


def odometry_of(state):
    message = Odometry()
    stamp = message.header.stamp
    stamp.sec, stamp.nanosec = divmod(round(state.time * 1e9), 10**9)
    message.header.frame_id = "map" if state.is_absolute else "odom"
    message.child_frame_id = "base_link"
    fill(message.pose.pose.position, state.pose.translation)
    fill(message.pose.pose.orientation, state.pose.rotation.to_xyzw())
    message.pose.covariance = state.covariance.ravel().tolist()
    fill(message.twist.twist.linear, state.pose.rotation.inverse() @ state.velocity)
    return message


class FusionNode(Node):
    def __init__(self):
        super().__init__("fusion")
        self.fusion = ft.Fusion(lag_seconds=2)  # it compiles now, before any message comes
        self.published_time = None
        self.publisher = self.create_publisher(Odometry, "odometry/fused", 10)
        self.create_subscription(Imu, "imu/data", self.on_imu, SENSOR_QUEUE)
        self.create_subscription(NavSatFix, "fix", self.on_fix, SENSOR_QUEUE)
        self.create_subscription(Odometry, "odom", self.on_odometry, SENSOR_QUEUE)
        self.create_timer(PERIOD, self.publish)

    def on_imu(self, message):
        self.fusion.add_imu(
            seconds(message),
            accelerometer=xyz(message.linear_acceleration),
            gyroscope=xyz(message.angular_velocity),
        )

    def on_fix(self, message):
        if message.status.status >= 0:
            place = message.latitude, message.longitude, message.altitude
            sigma = sigmas(message.position_covariance[::4])
            self.fusion.add_gnss(seconds(message), place, sigma=sigma)

    def on_odometry(self, message):
        self.fusion.add_odometry(
            seconds(message),
            velocity=xyz(message.twist.twist.linear),
            yaw_rate=message.twist.twist.angular.z,
            sigma=sigmas(message.twist.covariance[:15:7]),
        )

    def publish(self):
        state = self.fusion.state()
        if state is not None and state.time != self.published_time:
            self.publisher.publish(odometry_of(state))
            self.published_time = state.time


def main():
    rclpy.init()
    try:
        rclpy.spin(FusionNode())
    except KeyboardInterrupt:
        pass
    finally:
        rclpy.try_shutdown()


if __name__ == "__main__":
    main()
