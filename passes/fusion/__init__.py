"""Passes that turn casts into kernels, and fuse them."""
