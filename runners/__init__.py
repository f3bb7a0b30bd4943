"""The commands, the launching of workers, and the reports."""
