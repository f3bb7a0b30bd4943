"""`twinrun doctor`: reports on the environment, and tests it with real workers."""
