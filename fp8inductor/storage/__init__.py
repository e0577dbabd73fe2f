"""Frozen weights that exist only in FP8."""
