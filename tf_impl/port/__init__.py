"""The Keras side of `twinrun port`: exports a model and its training as a graph."""
