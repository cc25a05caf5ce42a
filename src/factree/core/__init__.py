"""Variables, factors and graphs, and the compiled kernels that evaluate them."""
