"""The values of the string-valued options. No torch is imported, so `--help` can list them."""

CHOICES = {
    "recipe": ("rowwise", "tensorwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"),
    "policy": ("auto", "always"),
    "head": ("high", "backward", "all"),
    "skip_padding": ("auto", "always", "never"),
    "cuda_graphs": ("auto", "always", "never"),
    "target": ("h100", "h200", "b200", "l40s", "rtx4090", "rtx5090"),
}
"""The default comes first, except that `target` has none."""
