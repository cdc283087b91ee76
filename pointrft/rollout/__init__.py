"""Generators, behind one interface."""
