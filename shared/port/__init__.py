"""Turns the graph that the Keras process exports into PyTorch source. It imports no framework."""
