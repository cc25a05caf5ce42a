"""From the log of an IMU, a GNSS receiver and wheels to a trajectory."""
