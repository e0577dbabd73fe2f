"""Benchmarks of whole training jobs."""
