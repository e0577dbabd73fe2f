"""Tell the partitioner what to save for backward, and what to recompute."""
