"""Lipschitz bounds by ellipsoids that follow the differences of all live tensors."""
