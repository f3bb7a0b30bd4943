"""`twinrun bench`: throughput and scaling measurements."""
