"""Keeps false measurements out of a smoother, and takes back verdicts that prove wrong."""
