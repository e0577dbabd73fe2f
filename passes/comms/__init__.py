"""Passes that send FP8 between ranks."""
