"""Shows what the backend does with a model: reports, graphs and rounding errors."""
