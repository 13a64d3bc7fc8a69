"""`certgsvd.output_range`."""
