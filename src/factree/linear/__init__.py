"""Sparse Gaussian elimination: dense frontal kernels driven over a clique tree."""
