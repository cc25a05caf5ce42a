"""Inertial measurement units: from stamped samples to factors."""
