"""The ``fp8inductor`` command."""
