"""Finished runs side by side: whether they may be compared, and what the comparison says."""
