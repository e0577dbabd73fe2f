"""The kernel generator: an IR (`program`) that runs as Triton (`codegen`) or as torch."""
