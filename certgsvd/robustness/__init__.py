"""Certified robustness radii from every route, and attacks for the other side of the bracket."""
