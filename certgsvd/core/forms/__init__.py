"""L2 radii from one quadratic form that serves every sample."""
