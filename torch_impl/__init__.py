"""PyTorch models, Keras-exact layers and optimizers, and PyTorch strategies."""
