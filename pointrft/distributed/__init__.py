"""Process groups, collectives and load balancing."""
