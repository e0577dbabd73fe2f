"""FP8 all-gather for FSDP2, which happens outside the compiled graph."""
