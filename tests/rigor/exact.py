"""Exact rational views of float64 tensors, and awkward floats to try them on."""

from fractions import Fraction

import numpy as np
import torch

LARGEST = torch.finfo(torch.float64).max
SMALLEST = 5e-324


def floats(values):
    return torch.tensor(values, dtype=torch.float64)


def rational(tensor):
    """A numpy array of Fractions, on which +, * and @ are exact."""
    return np.array([Fraction(v) for v in tensor.flatten().tolist()], dtype=object).reshape(tensor.shape)


def scattered(*shape, around=0, binades=30):
    """Floats of either sign, with exponents within so many binades of 2**around."""
    exponents = torch.randint(around - binades, around + binades + 1, shape)
    return torch.from_numpy(np.ldexp(torch.randn(shape, dtype=torch.float64).numpy(), exponents.numpy()))


def holds(ball, exact):
    return bool((abs(rational(ball.mid) - exact) <= rational(ball.rad)).all())


def corner(ball):
    """A random vertex of the ball, exactly."""
    return rational(ball.mid) + rational(ball.rad * (2 * torch.randint(2, ball.mid.shape) - 1))
