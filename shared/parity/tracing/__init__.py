"""Makes traces, by running a model through twinrun's own loop."""
