"""Arithmetic that accounts for its own rounding."""
