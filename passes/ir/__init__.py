"""What the passes share: building and reading nodes, listings, and `verify`."""
