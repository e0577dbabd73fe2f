"""Decides, on the dynamo graph, which matmuls run in FP8 and why."""
