"""Kernels for the Schur complement of a problem's points."""
