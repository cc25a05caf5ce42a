"""Compilation and threads: the only package that imports Numba or llvmlite."""
