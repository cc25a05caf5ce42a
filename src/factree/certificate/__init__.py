"""Certificates of global optimality for pose graphs, after SE-Sync (Rosen et al., 2019)."""
