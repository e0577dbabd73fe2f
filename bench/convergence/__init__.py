"""Paired training runs in bf16 and in FP8."""
