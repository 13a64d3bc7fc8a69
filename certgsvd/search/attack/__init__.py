"""Searches for the nearest inputs with another decision."""
