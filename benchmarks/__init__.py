"""Stock training scripts, and twinrun measured against them."""
