"""A training run apart from its framework: the plan, the loop, and the run folder."""
