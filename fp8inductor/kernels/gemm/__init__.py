"""FP8 GEMMs: dense ones call cuBLAS, and grouped ones are our own kernels."""
