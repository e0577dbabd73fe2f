"""FP8 GEMMs: dense ones call cuBLAS; grouped ones and those with fused epilogues are Triton."""
