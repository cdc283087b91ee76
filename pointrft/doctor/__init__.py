"""`pointrft doctor`: checks a machine and a recipe before a run."""
