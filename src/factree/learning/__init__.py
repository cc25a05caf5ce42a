"""A solve as a differentiable function of arrays, which `factree.torch` and `factree.jax` wrap."""
