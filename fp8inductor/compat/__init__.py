"""torch's private interfaces, by subject. Only this package and `distributed` touch them."""
