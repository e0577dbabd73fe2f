"""Errors against fp32, of a block and of pretrained models."""
