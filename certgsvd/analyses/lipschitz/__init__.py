"""`certgsvd.lipschitz`."""
