"""The FP8 GEMMs: dense ones from cuBLAS, and grouped ones and those with epilogues in Triton."""
