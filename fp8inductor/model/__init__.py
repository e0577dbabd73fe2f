"""A model's structure: its FQNs, its layers, its repeated blocks, and the role of each weight."""
