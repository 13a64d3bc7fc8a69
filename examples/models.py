"""The example's architecture, as a factory for `certgsvd lipschitz examples/models.py:fashion_mlp`."""

from collections import OrderedDict

from torch import nn


def fashion_mlp() -> nn.Module:
    """Ten logits from 1×28×28 pixels in [0, 1]."""
    return nn.Sequential(
        OrderedDict(
            flatten=nn.Flatten(),
            fc1=nn.Linear(28 * 28, 64),
            relu1=nn.ReLU(),
            fc2=nn.Linear(64, 64),
            relu2=nn.ReLU(),
            fc3=nn.Linear(64, 10),
        )
    )
