"""Compilation and threads: the one kernel decorator, its cache, intrinsics and the team."""
