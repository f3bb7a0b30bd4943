"""Reading data sets, and preparing each once for all workers."""
