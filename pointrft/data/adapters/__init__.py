"""One adapter per row layout, and the steps that follow every adapter."""
