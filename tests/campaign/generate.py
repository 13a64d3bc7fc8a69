"""Draws a small model from one of several families."""

import math

import numpy as np

from tests.campaign.draft import Draft
from tests.campaign.layers import (
    elementary,
    joins,
    moves,
    pointwise,
    resampling,
    ruled,
    spatial,
    spelled,
    tensors,
)
from tests.campaign.spec import Spec

OPSETS = (8, 9, 10, 11, 13, 13, 17, 17, 18, 20, 21, 23, 23, 24, 24)
NORMALIZED_SHARE = 0.2
MOST_ENTRIES = 48
# Values stay within float32's range, with room for the inputs that an import is replayed on.
LARGEST_VALUE = 1e34

ACTIVATIONS = (*pointwise.ACTIVATIONS, *spelled.ACTIVATIONS, ruled.bent, elementary.wave)
EXTRAS = (*pointwise.NORMS, *spelled.LAYERS, ruled.mixer)
SPATIAL = (*spatial.LAYERS, *resampling.LAYERS)
TENSORS = (*tensors.LAYERS, *moves.LAYERS)


def _one_of(d, x, layers):
    """The first layer drawn that fits and keeps the model small."""
    for _ in range(8):
        count = len(d.steps)
        y = d.pick(*layers)(d, x)
        small = y and math.prod(d.shape(y)) <= MOST_ENTRIES
        if small and all(map(_in_range, d.values[count + 1 :])) and d.fits_opset(d.steps[count:]):
            return y
        del d.steps[count:], d.values[count + 1 :]
    return x


def _in_range(value):
    return bool(value.abs().max() < LARGEST_VALUE)


def _activation(d, x):
    return _one_of(d, x, ACTIVATIONS)


def _skip(d, x):
    branch = x
    if d.chance(0.8):
        by_conv = 2 <= len(d.shape(x)) <= 4 and d.chance(0.7)
        branch = spatial.conv(d, x, same=True) if by_conv else tensors.dense(d, x, d.shape(x)[-1])
    branch = _activation(d, branch)
    op = d.pick("Add", "Add", "Add", "Sum", "Sub", "Sub", "Mean", "Max", "Min", "Concat")
    pair = d.pick((x, branch), (branch, x))
    return joins.concat(d, *pair) if op == "Concat" else joins.join(d, *pair, op)


def _stack(d, mixers, extras, most=2):
    x = d.start
    for _ in range(d.between(1, most)):
        x = _one_of(d, x, mixers)
        x = _one_of(d, x, extras) if d.chance(0.4) else x
        x = _activation(d, x) if d.chance(0.75) else x
    return x


def _head(d, x):
    """Logits whose biases put a boundary between the classes among ordinary inputs."""
    x = tensors.flatten(d, x)
    weight = d.weight((d.pick(1, 2, 2, 3, 4), *d.shape(x)), d.gain(x))
    return tensors.linear(d, x, weight, -np.median(d.values[x].numpy() @ weight.T, 0))


def _spike(d, logits):
    """Adds a pyramid to each logit, too narrow for any attack to find."""
    size, width = d.shape(0)[0], 2.0 ** -d.between(4, 16)
    place = d.rng.standard_normal(size).astype(np.float32)
    gaps = pointwise.curve(d, pointwise.with_constant(d, 0, "Sub", place), "Abs")
    height = pointwise.relu(d, tensors.linear(d, gaps, np.full((1, size), -1 / width), [1]))
    rises = d.rng.standard_normal((*d.shape(logits), 1)) * min(d.size(logits) * 100, 1e34)
    return joins.join(d, logits, tensors.linear(d, height, rises, 0 * rises[:, 0]), "Add"), (place, width)


def _planar(d):
    x = d.start
    for _ in range(d.between(1, 3)):
        x = tensors.dense(d, x, d.between(1, 4))
        x = d.pick(pointwise.relu, pointwise.relu, pointwise.leaky, pointwise.prelu)(d, x)
    return x


def _vector(d):
    return _stack(d, (tensors.dense, tensors.dense, _skip), (*EXTRAS, *TENSORS), 3)


def _image(d):
    return _stack(d, (*SPATIAL, _skip, _skip, _skip), (*EXTRAS, *SPATIAL))


def _mixed(d):
    return _stack(d, (*TENSORS, *EXTRAS, tensors.dense, _skip), SPATIAL)


def _products(d):
    layers = (*joins.PRODUCTS * 2, *elementary.LOCAL, *elementary.QUOTIENTS)
    return _stack(d, layers, (*EXTRAS, tensors.dense), d.pick(1, 1, 2))


def _lone(d):
    """One layer alone, whose bound is attained."""
    kinds = ACTIVATIONS, EXTRAS, SPATIAL, TENSORS, [tensors.dense]
    x = _one_of(d, d.start, d.pick(*kinds))
    return tensors.dense(d, x) if x == d.start else x


VECTORS = [(1,), (2,), (3,), (4,), (6,)]
IMAGES = [
    (1, 4, 4), (2, 3, 4), (2, 4, 4), (1, 5, 3), (4, 2, 2), (2, 6), (1, 7), (3, 4), (1, 2, 3, 3), (2, 2, 2, 2),
]  # fmt: skip
SEQUENCES = [(2, 2), (3, 2), (2, 3), (2, 4)]

# Each family's share, its input shapes and its body.
FAMILIES = {
    "planar": (0.10, [(2,)], _planar),
    "vector": (0.19, VECTORS, _vector),
    "spike": (0.04, VECTORS, _vector),
    "image": (0.25, IMAGES, _image),
    "mixed": (0.15, SEQUENCES + IMAGES, _mixed),
    "products": (0.12, SEQUENCES * 3 + VECTORS, _products),
    "lone": (0.15, VECTORS + IMAGES, _lone),
}


def generate(rng):
    family = str(rng.choice(list(FAMILIES), p=[share for share, *_ in FAMILIES.values()]))
    _, shapes, body = FAMILIES[family]
    shape = shapes[rng.integers(len(shapes))]
    d = Draft(rng, shape, int(rng.choice(OPSETS)))
    statistics = {}
    if family != "spike" and d.chance(NORMALIZED_SHARE):
        d.start, statistics = pointwise.normalized_input(d)
    x, logits, planted = body(d), None, None
    if x == d.start or family in ("planar", "spike") or (family != "lone" and d.chance(0.8)):
        logits = _head(d, x)
        if family == "spike":
            logits, planted = _spike(d, logits)
        if family != "planar" and d.chance(0.2):
            pointwise.softmax(d, logits) if d.shape(logits)[0] > 1 else pointwise.curve(d, logits, "Sigmoid")
    return Spec(
        family, shape, d.steps, d.opset, d.pick("N", "N", 1), logits, planted, d.chance(0.15), statistics
    )
