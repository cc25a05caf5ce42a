"""Solving a whole graph at once."""
