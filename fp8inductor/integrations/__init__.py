"""Routes into trainers that do not call ``torch.compile(backend="fp8")`` themselves."""
