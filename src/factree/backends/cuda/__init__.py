"""The batch solve on an NVIDIA GPU. Only `device`, `source` and `programs` load without CuPy."""
