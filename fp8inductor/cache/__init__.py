"""The FP8 copies that `cache_weights` keeps between calls."""
