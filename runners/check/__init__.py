"""`twinrun check`: traces a few training steps on each framework, and compares them."""
