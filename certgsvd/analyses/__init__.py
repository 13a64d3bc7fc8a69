"""The public functions and their results: search, then check."""
