"""The stages of a check that only scripts have: their data, their loops and their workers."""
