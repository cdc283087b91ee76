"""One update step, and the SFT and GRPO loops around it."""
