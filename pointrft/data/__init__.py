"""Reading data sets into Examples, and the records that follow: Example -> Prompt -> Group."""
