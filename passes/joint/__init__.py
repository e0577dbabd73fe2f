"""Passes on forward and backward together: they rewrite GEMMs and choose what is saved."""
