"""The import paths of SVDNet's helpers that the examples of 0.2.0 use."""
