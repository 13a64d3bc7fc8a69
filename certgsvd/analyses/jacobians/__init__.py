"""`certgsvd.jacobian`."""
