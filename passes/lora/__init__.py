"""Low-rank adapters beside converted linears."""
