"""Benchmarks, and the training run of the README."""
