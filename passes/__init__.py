"""The graph passes, one per file. `pipeline` lists them in order."""
