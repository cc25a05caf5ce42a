"""Numba's passes, arranged for kernels. No other folder imports Numba.

Much of what these files use is private to Numba, so check them against each new release.
"""
