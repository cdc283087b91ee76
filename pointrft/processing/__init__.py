"""Chat rendering, packing and row validation."""
