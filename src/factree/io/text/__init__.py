"""Compiled readers of text that is mostly numbers."""
