"""A model apart from its framework: its description, its recipe, and how two are paired."""
