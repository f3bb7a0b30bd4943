"""Observes a PyTorch training script as it runs."""
