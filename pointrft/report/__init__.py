"""An HTML page with curves, tables, and responses with their points drawn on the image."""
