"""Finds and rejects false measurements."""
