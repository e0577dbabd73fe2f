"""Counts for the benchmarks, which must know when a loop has become steady."""

replays = 0
lessons = 0
"""Calls after which later ones may run faster."""
