"""Trains a model against an estimate of its Lipschitz bound. Only `analyses` certifies the result."""
