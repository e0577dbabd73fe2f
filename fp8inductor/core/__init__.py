"""What every stage shares: options, formats, recipes, devices, tags and diagnostics."""
