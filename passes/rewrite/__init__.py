"""Turn the GEMMs of the joint graph into casts and scaled GEMMs, and share their work."""
