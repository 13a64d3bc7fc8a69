"""Scores that a constant mask sets to −∞, from the op that masks them to their softmax.

No node of a graph holds −∞. So masked scores are a pending node, which only `softmax` absorbs: the
finite scores, and a boolean `keep` that is False where they count as −∞.
"""

import math
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.graph import Node
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pending import MASK, is_activation


def is_masked(x: Any) -> bool:
    return isinstance(x, Node) and is_activation(x, MASK)


def parts(builder: Builder, x: Value) -> tuple[Value, Tensor]:
    """Of masked scores, the finite ones and `keep`, which has their shape."""
    return builder.source(x), x.op.parameters[0]


def hide(builder: Builder, x: Value, keep: Tensor) -> Value:
    """x with −∞ wherever the boolean `keep`, which broadcasts, is False."""
    if is_masked(x):
        x, kept = parts(builder, x)
        keep = kept & keep
    x = builder.broadcast(x, keep.shape)
    return x if keep.all() else builder.mark(x, MASK, keep.expand(x.shape))


def add_bias(builder: Builder, x: Value, bias: Tensor) -> Value:
    """x plus a constant, where either may hold −∞."""
    if is_masked(x):
        scores, keep = parts(builder, x)
        return hide(builder, add_bias(builder, scores, bias), keep)
    keep = bias != -math.inf
    finite = torch.where(keep, bias, 0.0)
    return hide(builder, builder.affine(x, shift=finite) if finite.any() else x, keep)


def softmax(builder: Builder, x: Value, axis: int, log: bool = False) -> Value:
    scores, keep = parts(builder, x) if is_masked(x) else (x, None)
    return builder.softmax(scores, axis, log, keep)
