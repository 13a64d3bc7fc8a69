"""`certgsvd.prove`."""
