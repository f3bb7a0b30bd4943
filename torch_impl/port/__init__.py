"""The PyTorch side of `twinrun port`."""
