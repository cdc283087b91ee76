"""The memory estimator and planner, for training and for generation alone."""
