"""Bounds on a region by interval arithmetic and backward CROWN."""
