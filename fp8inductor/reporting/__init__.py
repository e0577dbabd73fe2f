"""What a compile tells its user: records, logs, warnings and `capture`."""
