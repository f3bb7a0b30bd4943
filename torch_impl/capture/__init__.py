"""`capture=true`: a training step as CUDA graphs, so that the GPU does not wait for Python."""
