"""Drives whose truth is known in closed form, the KITTI drive, and writing them as bags."""

from dataclasses import dataclass, field

import numpy as np
import pymap3d
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

import factree as ft
from factree.fusion.bags import read_bag

EPOCH = 1.7e9
ORIGIN = (-33.9, 151.2, 40.0)


def slope(function, times, step=1e-3):
    return (function(times + step) - function(times - step)) / (2 * step)


@dataclass
class Drive:
    """Measurements as columns, with the time first."""

    imu: np.ndarray | None = None
    fixes: np.ndarray | None = None  # east, north, up, and their one variance
    odometry: np.ndarray | None = None  # speed and rate of turn
    transforms: list = field(default_factory=list)

    def tables(self):
        return self.imu, self.fixes, self.odometry

    def geodetic(self):
        return np.column_stack(pymap3d.enu2geodetic(*self.fixes[:, 1:4].T, *ORIGIN))

    def add_to(self, fusion):
        if self.imu is not None and len(self.imu):
            times, force, rate = np.hsplit(self.imu, [1, 4])
            fusion.add_imu(times[:, 0], accelerometer=force, gyroscope=rate)
        if self.fixes is not None and len(self.fixes):
            sigma = np.sqrt(self.fixes[:, [4, 4, 4]])
            fusion.add_gnss(self.fixes[:, 0], self.geodetic(), sigma=sigma)
        if self.odometry is not None and len(self.odometry):
            times, speed, turn = self.odometry.T
            fusion.add_odometry(times, velocity=np.outer(speed, [1, 0, 0]), yaw_rate=turn)
        return fusion

    def fusion(self, **settings):
        return self.add_to(ft.Fusion(origin=None if self.fixes is None else ORIGIN, **settings))

    def arrivals(self, step, lateness=lambda role, times: 0):
        """What comes in each `step` of time, as drives."""
        tables = dict(zip(("imu", "fixes", "odometry"), self.tables(), strict=True))
        slots = {
            role: (table[:, 0] + lateness(role, table[:, 0])) // step
            for role, table in tables.items()
            if table is not None
        }
        for slot in np.unique(np.concatenate(list(slots.values()))):
            yield Drive(**{role: tables[role][own == slot] for role, own in slots.items()})

    def states(self, fusion, *timing):
        """Those of a live fusion, after each of the `arrivals`."""
        states = (part.add_to(fusion).state() for part in self.arrivals(*timing))
        return list(filter(None, states))


class Car:
    """It follows a figure of eight at a changing speed, with its IMU turned any way."""

    def __init__(self, seed, hills=1.0, imu_place=(0, 0, 0), antenna=(0, 0, 0)):
        self.rng = np.random.default_rng(seed)
        self.heading = Rotation.from_euler("z", self.rng.uniform(-np.pi, np.pi))
        self.mounting = Rotation.random(random_state=self.rng)
        self.hills = hills
        self.imu_place = np.array(imu_place, float)
        self.antenna = np.array(antenna, float)

    def position(self, times):
        along = 0.1 * times + 0.08 * np.sin(0.6 * times)
        path = [60 * np.sin(along), 30 * np.sin(2 * along), self.hills * np.sin(3 * along)]
        return self.heading.apply(np.column_stack(path))

    def attitude(self, times):
        x, y, z = slope(self.position, times).T
        angles = [np.arctan2(y, x), -np.arctan2(z, np.hypot(x, y))]
        return Rotation.from_euler("ZY", np.column_stack(angles))

    def place_of(self, point):
        return lambda times: self.position(times) + self.attitude(times).apply(point)

    def rate(self, times):
        return (self.attitude(times - 1e-3).inv() * self.attitude(times + 1e-3)).as_rotvec() / 2e-3

    def drive(self, seconds=60, imu_rate=50, sigma=0.3, scale=1.0, delay=0.0, gyroscope_bias=0.01):
        noise = self.rng.normal
        times = np.arange(0, seconds, 1 / imu_rate)
        acceleration = slope(lambda t: slope(self.place_of(self.imu_place), t), times)
        to_imu = (self.attitude(times) * self.mounting).inv()
        force = to_imu.apply(acceleration + np.array([0, 0, 9.81])) + noise(0, 0.05, 3)
        rate = self.mounting.inv().apply(self.rate(times)) + noise(0, gyroscope_bias, 3)
        imu = [EPOCH + times, noise(force, 0.05), noise(rate, 0.002)]
        times = np.arange(0.237, seconds - 0.5, 0.5)
        places = noise(self.place_of(self.antenna)(times), sigma)
        fixes = [EPOCH + times + delay, places, np.full(len(times), sigma**2)]
        times = np.arange(0.011, seconds - 0.1, 0.05)
        speed = np.linalg.norm(slope(self.position, times), axis=1) / scale
        odometry = [EPOCH + times, noise(speed, 0.02), noise(self.rate(times)[:, 2], 0.005)]
        return Drive(*map(np.column_stack, (imu, fixes, odometry)))

    def error(self, path):
        return rms(path.poses.translation - self.position(path.times - EPOCH))


def rms(vectors):
    return np.sqrt(np.square(vectors).sum(axis=1).mean())


def positions_at(times, stamps, positions):
    return np.column_stack([np.interp(times, stamps, axis) for axis in positions.T])


def falsify(rng, fixes, share=0.05):
    """Moves some fixes by 15 to 100 m, and returns their indices."""
    chosen = np.sort(rng.choice(len(fixes), round(share * len(fixes)), replace=False))
    moves = np.outer(rng.uniform(15, 100, len(chosen)), [1, 0, 0])
    fixes[chosen, 1:4] += Rotation.random(len(chosen), random_state=rng).apply(moves)
    return chosen


def kitti(data, seed):
    """Every fifth fix, some false, with any mounting and heading; and the other fixes."""
    rng = np.random.default_rng(seed)
    samples = np.loadtxt(data / "imu/KittiEquivBiasedImu.txt.gz", skiprows=1)
    fixes = np.loadtxt(data / "imu/KittiGps_converted.txt", skiprows=2, delimiter=",")
    mounting = Rotation.random(random_state=rng)
    imu = [samples[:, 0], mounting.apply(samples[:, 2:5]), mounting.apply(samples[:, 5:8])]
    fixes[:, 1:] = Rotation.from_euler("z", rng.uniform(-np.pi, np.pi)).apply(fixes[:, 1:])
    used = np.column_stack([fixes, np.full(len(fixes), 0.1**2)])[::5]
    falsify(rng, used)
    return Drive(np.column_stack(imu), used), np.delete(fixes, np.s_[::5], axis=0)


def series_of(bag):
    return read_bag(bag, dict.fromkeys(["imu", "gnss", "odometry"])).series


def husky_outages(data):
    """Each 30 s stretch is withheld once, in three solves. Returns the horizontal errors at its
    fixes, their squares in standard deviations, and the errors of wheels and gyroscope alone."""
    bag = data / "logs/husky.bag"
    imu, gnss, wheels = map(series_of(bag).get, ["imu", "gnss", "odometry"])
    origin = gnss.rows[0, :3]
    fixes = np.transpose(pymap3d.geodetic2enu(*gnss.rows[:, :3].T, *origin))[:, :2]
    # The IMU lies on its side, with y up. Each outage starts from the last fix and fused heading.
    heading = np.cumsum(imu.rows[:, 4]) * imu.period()
    steps = np.interp(imu.times, wheels.times, wheels.rows[:, 0]) * np.exp(1j * heading)
    reckoned = np.interp(gnss.times, imu.times, np.cumsum(steps) * imu.period())
    stretches = (gnss.times - gnss.times[0] - 10) // 30
    results = []
    for phase in range(3):
        is_withheld = (stretches >= 0) & (stretches % 3 == phase)
        kept = gnss.take(~is_withheld)
        withheld = gnss.take(is_withheld)
        fusion = ft.Fusion.from_log(bag, gnss="none", origin=origin)
        fusion.add_gnss(kept.times, kept.rows[:, :3], sigma=np.sqrt(kept.rows[:, 3:]))
        path = fusion.solve()
        places = positions_at(withheld.times, path.times, path.poses.translation)
        errors = places[:, :2] - fixes[is_withheld]
        spreads = path.covariances[path.times.searchsorted(withheld.times), :2, :2]
        spreads = spreads + withheld.rows[:, 3:5, np.newaxis] * np.eye(2)
        squares = np.einsum("ni,nij,nj->n", errors, np.linalg.inv(spreads), errors)
        last = np.maximum.accumulate(np.where(is_withheld, 0, np.arange(len(fixes))))[is_withheld]
        fused = path.poses.rotation.to_rpy()[path.times.searchsorted(gnss.times[last]), 2]
        turn = np.exp(1j * (fused - np.interp(gnss.times[last], imu.times, heading)))
        travel = turn * (reckoned[is_withheld] - reckoned[last])
        misses = fixes[last] + np.column_stack([travel.real, travel.imag]) - fixes[is_withheld]
        results.append((errors, squares, misses))
    return map(np.concatenate, zip(*results, strict=True))


def write_bag(path, drive, *, topics=("/imu",), twist=True):
    """ROS 1 if the name ends in .bag, else ROS 2: in MCAP if the name says so, or in SQLite."""
    is_ros1 = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    if "tf2_msgs/msg/TFMessage" not in store.types:
        text = "geometry_msgs/TransformStamped[] transforms"
        store.register(get_types_from_msg(text, "tf2_msgs/msg/TFMessage"))
    kinds = {name.rpartition("/")[2]: kind for name, kind in store.types.items()}
    kinds["Time"] = store.types["builtin_interfaces/msg/Time"]

    def make(kind, *fields):
        return kinds[kind](*fields)

    def header(time, frame):
        stamp = make("Time", *divmod(round(time * 1e9), 10**9))
        return make("Header", *[0] * is_ros1, stamp, frame)

    def messages():
        level = make("Quaternion", 0, 0, 0, 1)
        unknown = np.zeros(9)
        for parent, child, place, rotation in drive.transforms:
            pose = make("Transform", make("Vector3", *place), make("Quaternion", *rotation))
            stamped = make("TransformStamped", header(0, parent), child, pose)
            yield "/tf_static", make("TFMessage", [stamped])
        for row in [] if drive.imu is None else drive.imu.tolist():
            fields = level, unknown, make("Vector3", *row[4:]), unknown, make("Vector3", *row[1:4])
            for topic in topics:
                yield topic, make("Imu", header(row[0], "imu"), *fields, unknown)
        if drive.fixes is not None:
            for row, place in zip(drive.fixes, drive.geodetic(), strict=True):
                status = make("NavSatStatus", -1 if row[4] < 0 else 0, 1)
                spread = row[4] * np.eye(3).ravel()
                yield "/fix", make("NavSatFix", header(row[0], "/gps"), status, *place, spread, 2)
        pose = ft.SE3.identity()
        for time, speed, turn in [] if drive.odometry is None else drive.odometry:
            parts = make("Point", *pose.translation), make("Quaternion", *pose.rotation.to_xyzw())
            rates = make("Vector3", speed * twist, 0, 0), make("Vector3", 0, 0, turn * twist)
            spread = np.diag([1e-3, 1e-3, 1e6, 1e6, 1e6, 0.03]).ravel()
            fields = (
                make("PoseWithCovariance", make("Pose", *parts), spread),
                make("TwistWithCovariance", make("Twist", *rates), spread),
            )
            yield "/odom", make("Odometry", header(time, "odom"), "base_link", *fields)
            if not twist:
                pose = pose.retract(0.05 * np.array([speed, 0, 0, 0, 0, turn]))
        yield "/chatter", make("String", "hello")

    plugin = rosbag2.StoragePlugin["MCAP" if "mcap" in path.name else "SQLITE3"]
    writer = (
        rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=8, storage_plugin=plugin)
    )
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    connections = {}
    with writer:
        for received, (topic, message) in enumerate(messages()):
            kind = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=store)
            writer.write(connections[topic], received + 1, serialize(message, kind))
    return path
