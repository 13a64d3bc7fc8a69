"""Proved Lipschitz bounds and generalized SVDs for neural networks."""
