"""Drawn charts, a byte-level tokenizer and random models."""
