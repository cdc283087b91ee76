"""Answer rules and rewards."""
