"""An LM head and its cross-entropy as one op, which never materializes all the logits."""
