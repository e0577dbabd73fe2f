"""Benchmarks of one block."""
