"""`certgsvd.gsvd`."""
