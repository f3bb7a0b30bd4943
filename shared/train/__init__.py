"""The framework-independent parts of training: the plan, the loops and the run folder."""
