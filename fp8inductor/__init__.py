"""Train an untouched model in FP8: ``torch.compile(model, backend="fp8")``.

The backend's name, its options and their environment variables are the public interface. Every
submodule is internal.
"""

# TORCH_LOGS=fp8inductor imports this file during `import torch`: do not import torch here.
