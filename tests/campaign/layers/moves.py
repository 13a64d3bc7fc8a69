"""torch's rarer ways to move entries. NumPy says what each does, and ONNX gets that as a Gather."""

import math
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view

from tests.campaign.layers import tensors


def _patches(x):
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)]), (2, 2), (2, 3))[:, :, ::2]
    return windows.transpose(0, 1, 4, 5, 2, 3).reshape(1, 4 * x.shape[1], -1)


def _written(x, source, key):
    x = x.clone() if isinstance(x, torch.Tensor) else x.copy()
    x[key] = source[key]
    return x


def _with_diagonal(x, source):
    return np.where(np.eye(*x.shape[-2:], dtype=bool), source, x)


# The ranks of one sample that each takes, torch's function and NumPy's. The last axis is 2 or longer.
ANY, MATRICES = (1, 2, 3, 4), (2, 3, 4)
MOVES = {
    "flip": (ANY, lambda x: x.flip(-1), lambda x: x[..., ::-1]),
    "roll": (ANY, lambda x: x.roll(1, -1), lambda x: np.roll(x, 1, -1)),
    "repeat_interleave": (ANY, lambda x: x.repeat_interleave(2, -1), lambda x: x.repeat(2, -1)),
    "unfold": (ANY, lambda x: x.unfold(-1, 2, 1), lambda x: sliding_window_view(x, 2, -1)),
    "rot90": (MATRICES, lambda x: x.rot90(1, (-2, -1)), lambda x: np.rot90(x, 1, (-2, -1))),
    "diagonal": (MATRICES, lambda x: x.diagonal(1, -2, -1), lambda x: x.diagonal(1, -2, -1)),
    "tril": (MATRICES, torch.tril, np.tril),
    "triu": (MATRICES, lambda x: x.triu(1), lambda x: np.triu(x, 1)),
    "im2col": ((3,), lambda x: F.unfold(x, 2, padding=(1, 0), stride=(2, 1)), _patches),
}
# These take some entries from a second tensor of the same shape.
OVERWRITES = {
    "slice_scatter": (ANY, *[lambda x, source: _written(x, source, np.s_[..., 1::2])] * 2),
    "select_scatter": (ANY, *[lambda x, source: _written(x, source, np.s_[..., -1])] * 2),
    "diagonal_scatter": (
        MATRICES,
        lambda x, source: x.diagonal_scatter(source.diagonal(0, -2, -1), 0, -2, -1),
        _with_diagonal,
    ),
}


def move(d, x):
    table, shape = MOVES | OVERWRITES, d.shape(x)
    name = d.pick(*(name for name, (ranks, *_) in table.items() if len(shape) in ranks), None)
    if not name or shape[-1] < 2:
        return None
    _, in_torch, in_numpy = table[name]
    inputs = [x] if name in MOVES else [x, tensors.dense(d, x, shape[-1])]
    # Counted from 1, since NumPy fills with 0.
    places = in_numpy(*np.arange(1, len(inputs) * math.prod(shape) + 1).reshape(-1, 1, *shape))[0]

    def write(g, *operands):
        flat = g("Concat", *(g("Flatten", operand) for operand in operands), axis=1)
        return g("Gather", g("Pad", flat, [0, 1, 0, 0]), places.astype(np.int64), axis=1)

    def exactly(*operands):
        return np.where(places > 0, in_numpy(*operands), Fraction(0))

    return d.add(name, inputs, torch=in_torch, onnx=write, exact=exactly)


LAYERS = (move,) * 4
