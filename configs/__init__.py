"""The built-in experiments and layouts."""
