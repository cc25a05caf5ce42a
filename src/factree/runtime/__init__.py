"""Compilation and threads: the kernel decorators, their cache, intrinsics and the thread pool."""
