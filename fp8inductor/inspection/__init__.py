"""Inspect a model outside training: the work behind `explain`, `dump`, `numerics` and `bench`."""
