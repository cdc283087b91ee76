"""Evaluation of a saved model: generation, scoring and statistics."""
