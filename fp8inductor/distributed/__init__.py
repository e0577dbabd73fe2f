"""Sharded and gathered weights, for FSDP2's FP8 all-gather, which happens outside the graph."""
