"""Graph edits that only avoid bugs in Inductor."""
