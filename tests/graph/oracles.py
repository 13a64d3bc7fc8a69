"""Small graphs around each op that mixes entries nonlinearly, and their values in mpmath."""

import mpmath
import numpy as np
import torch

from tests.nets import build

SHAPE = (2, 3, 3)
KEEP = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 1, 1]]) > 0
exp, log, sqrt = (np.vectorize(f, otypes=[object]) for f in (mpmath.exp, mpmath.log, mpmath.sqrt))


def halves(b, x):
    return [b.rearrange(x, lambda at, i=i: at[i]) for i in range(2)]


def normalized(x, eps, centered):
    x = x - x.sum(-1, keepdims=True) / 3 * centered
    return x / sqrt((x * x).sum(-1, keepdims=True) / 3 + eps)


def log_softmax(x, axis):
    x = x - x.max(axis, keepdims=True)
    return x - log(exp(x).sum(axis, keepdims=True))


def masked_softmax(x):
    return exp(log_softmax(np.where(KEEP.numpy(), x, -mpmath.inf), -1))


CASES = {
    "multiply": (lambda b, x: b.multiply(*halves(b, x)), lambda x: x[0] * x[1]),
    "square": (lambda b, x: b.multiply(x, x), lambda x: x * x),
    "matmul": (lambda b, x: b.matmul(*halves(b, x)), lambda x: x[0].dot(x[1])),
    "matrix square": (lambda b, x: b.matmul(x, x), lambda x: np.stack([m.dot(m) for m in x])),
    "length": (lambda b, x: b.length(x), lambda x: sqrt((x * x).sum(-1))),
    "padded length": (lambda b, x: b.length(x, 0.1), lambda x: sqrt((x * x).sum(-1) + 0.1)),
    "softmax": (lambda b, x: b.softmax(x, 1), lambda x: exp(log_softmax(x, 1))),
    "log softmax": (lambda b, x: b.softmax(x, 0, log=True), lambda x: log_softmax(x, 0)),
    "masked softmax": (lambda b, x: b.softmax(x, -1, keep=KEEP), masked_softmax),
    "layer norm": (lambda b, x: b.normalize(x, 1e-5, True), lambda x: normalized(x, 1e-5, True)),
    "rms norm": (lambda b, x: b.normalize(x, 1e-322, False), lambda x: normalized(x, 1e-322, False)),
}


def graph_of(name):
    return build(SHAPE, CASES[name][0]).graph


def exactly(tensor):
    return np.vectorize(mpmath.mpf, otypes=[object])(tensor.numpy())


def exact_outputs(name, points):
    """(points, outputs), at mpmath's current precision."""
    return np.stack([CASES[name][1](point).flatten() for point in exactly(points)])
