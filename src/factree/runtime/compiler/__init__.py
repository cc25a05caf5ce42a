"""Numba's passes, arranged for kernels. No other folder imports Numba."""
