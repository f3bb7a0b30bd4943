"""Sending what a script writes to a shadow folder."""
