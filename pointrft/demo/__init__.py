"""The whole method on drawn charts and a tiny model, with no download."""
