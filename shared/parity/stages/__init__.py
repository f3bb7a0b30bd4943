"""The stages of a check, one a file. Each measures its tensors and diagnoses a difference."""
