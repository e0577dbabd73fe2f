"""The `check` command: test this machine, or under torchrun this cluster."""
