"""The Point-CoT pipeline: a reasoner writes the steps, and a pointer locates their targets."""
