"""What runs beside a compile: `explain`, the stages of `dump`, and `numerics`."""
