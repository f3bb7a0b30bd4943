"""Observes a Keras training script as it runs."""
