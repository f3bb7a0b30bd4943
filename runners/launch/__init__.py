"""Starting a job's workers, by ourselves or under a launcher, and seeing them to the end."""
