"""The command `check`: tests this machine, or under torchrun this cluster."""
