"""The ways in which PyTorch workers train one model, a file for each."""
