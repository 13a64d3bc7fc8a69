"""Robustness radii from the other bounds."""
