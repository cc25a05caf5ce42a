"""Seeded problems with independent oracles. Tests draw a few, and benchmarks many."""
