"""The kernel generator: one small IR (`program`) that runs as Triton (`codegen`) or torch (`twin`)."""
