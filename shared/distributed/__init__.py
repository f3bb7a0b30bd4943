"""A job's workers: their ranks, their process group, and how they stop together."""
