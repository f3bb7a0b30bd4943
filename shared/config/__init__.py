"""YAML and `key=value` in, a typed and checked `Config` out."""
