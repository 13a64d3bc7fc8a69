"""Bounds on a graph's Jacobian, piece by piece: on its norm, and on each partial derivative."""
