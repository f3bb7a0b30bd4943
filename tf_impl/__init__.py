"""Keras models and TensorFlow strategies."""
