"""What the two sides of `twinrun convert` share: their passes, and the proof made of them."""
