"""torch's private interfaces, by subject. No module outside this and `fsdp` touches them."""
