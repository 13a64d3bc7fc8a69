"""Searches for sections and their multipliers."""
