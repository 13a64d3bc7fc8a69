"""`certgsvd.radius`."""
