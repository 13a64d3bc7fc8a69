"""Measures a model by its outputs alone. Nothing here is certified."""
