"""A job's workers: their ranks, their group, and how they stop together."""
