"""A model while it is being drawn, and the awkward weights that it gets."""

import math

import numpy as np
import torch

from tests.campaign.spec import Step, Writer

DECADES = 30
PROBES = 8


def single(number):
    """ONNX stores attributes in float32, so every form gets that number."""
    return float(np.float32(number))


class Draft:
    """Follows a few inputs through the steps, so that layers know their input's shape and size."""

    def __init__(self, rng, shape, opset):
        self.rng, self.opset, self.steps = rng, opset, []
        self.values = [torch.tensor(rng.standard_normal((PROBES, *shape)))]
        self.wildness = self.pick(0, 0, 0.3, 1)
        self.oddness = self.pick(0, 0.3, 0.8)
        # The value that the model's own layers start from.
        self.start = 0

    def add(self, name, inputs, *weights, torch, onnx, exact):
        """`torch` may be a dict of spellings of one function, of which one is drawn."""
        if isinstance(torch, dict):
            spelling = self.pick(*torch)
            name, torch = f"{spelling}:{name}", torch[spelling]
        self.steps.append(Step(name, tuple(inputs), weights, torch, onnx, exact))
        constants = (self.values[0].new_tensor(weight) for weight in weights)
        self.values.append(torch(*(self.values[source] for source in inputs), *constants))
        return len(self.steps)

    def fits_opset(self, steps):
        writer = Writer(self.opset)
        for step in steps:
            step.onnx(writer, *["x"] * len(step.inputs), *step.weights)
        return writer.fits_opset()

    def shape(self, x):
        return tuple(self.values[x].shape[1:])

    def size(self, x):
        return float(self.values[x].abs().max()) or 1.0

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return bool(self.rng.random() < share)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def gain(self, x):
        """A scale for weights that act on x: it keeps the result within float32's range."""
        wanted = 10 ** self.rng.uniform(-DECADES, DECADES) if self.chance(self.wildness) else 2.0
        return float(np.clip(wanted / self.size(x), 10.0**-DECADES, 10.0**DECADES))

    def weight(self, shape, scale=1.0):
        rows = self.rng.standard_normal((shape[0], math.prod(shape[1:]))) if shape else np.ones((1, 1))
        oddity = self.pick(*ODDITIES) if self.chance(self.oddness) else None
        rows = oddity(self.rng, rows, scale) if oddity else rows * scale
        return rows.clip(-1e37, 1e37).astype(np.float32).reshape(shape)

    def offset(self, shape, size):
        """Now and then far larger than what it is added to, so that float32 loses that."""
        size *= self.pick(0, 1e3, 1e7) if self.chance(self.oddness / 4) else 0.3
        return self.weight(shape, min(size, 10.0**DECADES))


def _rank_one(rng, rows, scale):
    return np.outer(rows[:, 0], rows[0]) * scale


def _twin_rows(rng, rows, scale):
    return (rows[:1] + rng.choice([0, 1e-7, 1e-4]) * rows) * scale


def _cancelling_columns(rng, rows, scale):
    pairs = rows.shape[1] // 2
    rows[:, pairs : 2 * pairs] = -rows[:, :pairs] * (1 + rng.choice([0, 2.0**-23, 1e-4]))
    return rows * scale


def _sparse(rng, rows, scale):
    return rows * (rng.random(rows.shape) < rng.choice([0, 0.4, 0.4, 0.7])) * scale


def _subnormal(rng, rows, scale):
    return np.where(
        rng.random(rows.shape) < rng.choice([0.3, 0.3, 1]), rows * 10 ** rng.uniform(-45, -38), rows * scale
    )


def _spread(rng, rows, scale):
    return rows * scale * 10 ** rng.uniform(-rng.choice([4, 12, 40]), 0, rows.shape)


def _whole_numbers(rng, rows, scale):
    return rows.round() * 2.0 ** round(math.log2(scale or 1))


def _positive(rng, rows, scale):
    return abs(rows) * scale


def _identity(rng, rows, scale):
    """Bounds are attained here, so that any rounding on the wrong side shows."""
    return np.eye(*rows.shape) * scale


ODDITIES = (
    _rank_one, _twin_rows, _cancelling_columns, _sparse, _subnormal, _spread, _whole_numbers, _positive,
    _identity,
)  # fmt: skip
