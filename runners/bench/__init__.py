"""Throughput measurements: which to make, and what they say."""
