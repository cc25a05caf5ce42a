"""Synthetic problems with ground truth."""
