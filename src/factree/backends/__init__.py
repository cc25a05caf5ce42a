"""Batch solves whose linear algebra runs elsewhere: on a GPU, or across MPI ranks."""
