"""Mixture-of-experts layers: grouped GEMMs, and the routing of tokens around them."""
