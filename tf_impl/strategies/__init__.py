"""The ways in which TensorFlow workers train one model, a file for each."""
