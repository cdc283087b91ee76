"""Errors, filesystem, JSON, logging and the OpenAI client."""
