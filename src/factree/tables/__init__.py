"""Discrete models, their tables, and the messages that exact and loopy inference pass."""
