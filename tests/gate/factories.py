"""Models whose outputs are easily misread. With s = x₀ + x₁, each single output turns at s = 0."""

import torch
from torch import nn


def linear(weight, bias):
    layer = nn.Linear(2, len(bias))
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer


class Squashed(nn.Module):
    def __init__(self, offset, gain):
        super().__init__()
        self.total, self.offset, self.gain = linear([[1.0, 1.0]], [0.0]), offset, gain

    def forward(self, x):
        return self.offset + self.gain * self.total(x).sigmoid()


def complement():
    return Squashed(1.0, -1.0)


def percentage():
    return Squashed(0.0, 100.0)


def price():
    """A regression: 200 + s."""
    return linear([[1.0, 1.0]], [200.0])


def tags():
    """Label 0 is always on, and far the largest. Label 1 is on where x₀ > 0."""
    return nn.Sequential(linear([[0.0, 0.0], [1.0, 0.0]], [8.0, 0.0]), nn.Sigmoid())


def half():
    """At (2000, 2000) the bias is lost to float16's rounding, and the tie goes to class 0."""
    return linear([[1.0, 0.0], [0.0, 1.0]], [0.0, 0.25]).half()


def constant():
    return linear([[0.0, 0.0], [0.0, 0.0]], [1.0, 0.0])


def unweighted():
    return nn.Linear(2, 2)
