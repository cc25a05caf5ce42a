"""factree's own files: saved graphs, solutions and smoothers, and checkpoints."""
