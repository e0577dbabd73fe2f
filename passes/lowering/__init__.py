"""Passes that turn kernels into Inductor's launches, and the lowerings themselves."""
