"""Comparing two frameworks step by step, and explaining a difference."""
