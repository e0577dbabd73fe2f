"""The features of `prepare` that know about transformers."""
