"""Puts a model behind wrappers, so that only a hook or an overridden method makes it run."""

from types import MethodType

import torch
from torch import nn

SHARE = 0.3


class Shell(nn.Module):
    """The identity, which holds the model."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return x


class Forgetful(Shell):
    def __getstate__(self):
        return {**vars(self), "_forward_hooks": {}}


class Switched(Shell):
    def train(self, mode=True):
        self.runs = not mode
        return super().train(mode)

    def forward(self, x):
        return self.body(x) if self.runs else x


class Forwarding(nn.DataParallel):
    def forward(self, x):
        return _run(self, super().forward(x))


class Calling(nn.DataParallel):
    def __call__(self, x):
        return _run(self, super().__call__(x))


def _run(module, x):
    return next(layer for layer in module.modules() if isinstance(layer, Shell)).body(x)


def _pre_hook(module):
    module.register_forward_pre_hook(lambda own, inputs: _run(own, *inputs))
    return module


def _hook(module):
    module.register_forward_hook(lambda own, inputs, output: _run(own, output))
    return module


def _replaced_forward(module):
    module.forward = MethodType(_run, module)
    return module


WRAPPERS = (nn.DataParallel, lambda module: torch.compile(module, backend="eager"))
# Each takes the model, and a function that puts a module into one or two wrappers.
WAYS = {
    "plain": lambda model, wrap: wrap(model),
    "pre-hook": lambda model, wrap: _pre_hook(wrap(Shell(model))),
    "hook": lambda model, wrap: _hook(wrap(Shell(model))),
    "inner hook": lambda model, wrap: wrap(nn.DataParallel(_hook(wrap(Shell(model))))),
    "replaced forward": lambda model, wrap: _replaced_forward(wrap(Shell(model))),
    "overridden forward": lambda model, wrap: wrap(Forwarding(Shell(model))),
    "overridden __call__": lambda model, wrap: Calling(wrap(Shell(model))),
    "__getstate__": lambda model, wrap: wrap(_hook(Forgetful(model))),
    "train()": lambda model, wrap: wrap(Switched(model)),
}


def wrapped(model, way, rng):
    """A module in eval mode that computes what the model does."""

    def wrap(module):
        for position in rng.permutation(len(WRAPPERS))[: rng.integers(1, 3)]:
            module = WRAPPERS[position](module)
        return module

    return WAYS[way](model, wrap).eval()


def sometimes_wrapped(model, rng):
    """The way's name, and the module."""
    if rng.random() >= SHARE:
        return "none", model
    way = str(rng.choice(list(WAYS)))
    return way, wrapped(model, way, rng)
