"""`twinrun port`."""
