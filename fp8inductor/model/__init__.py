"""What a model is made of: its names, its layers, its blocks, and the role of each weight."""
