"""Response syntax and coordinate frames."""
