"""Attention and its constant masks, in the form that the dedicated bound recognises."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.frontends import moves
from certgsvd.frontends.builder import Builder, Value


@dataclass(frozen=True)
class Masked:
    """Scores that are −∞ where `keep`, of their shape, is False. No node holds that: a softmax must."""

    scores: Value
    keep: Tensor


Scores = Value | Masked


def hide(builder: Builder, x: Scores, keep: Tensor) -> Scores:
    """x with −∞ wherever the boolean `keep`, which broadcasts, is False."""
    if isinstance(x, Masked):
        return hide(builder, x.scores, x.keep & keep)
    x = builder.broadcast(x, keep.shape)
    return x if keep.all() else Masked(x, keep.expand(x.shape))


def add_bias(builder: Builder, x: Scores, bias: Tensor) -> Scores:
    """x plus a constant that may hold −∞."""
    if isinstance(x, Masked):
        return hide(builder, add_bias(builder, x.scores, bias), x.keep)
    keep = bias != -math.inf
    finite = torch.where(keep, bias, 0.0)
    return hide(builder, builder.affine(x, shift=finite) if finite.any() else x, keep)


def softmax(builder: Builder, x: Scores, axis: int, log: bool = False) -> Value:
    if isinstance(x, Masked):
        return builder.softmax(x.scores, axis, log, x.keep)
    return builder.softmax(x, axis, log)


def causal_mask(builder: Builder, queries: int, keys: int) -> Tensor:
    """Query i keeps the keys up to i."""
    builder.check_size((queries, keys))
    return torch.ones(queries, keys, dtype=torch.bool).tril()


def attend(
    builder: Builder,
    queries: Value,
    keys: Value,
    values: Value,
    *,
    scale: float | None = None,
    masks: tuple[Tensor, ...] = (),
) -> Value:
    """softmax(scale·Q·Kᵀ + masks)·V for (…, heads, length, width); the scale defaults to 1/√width.

    A boolean mask says which scores are kept, and any other is added. Keys and values with fewer heads
    than the queries serve groups of neighbouring heads.
    """
    if min(len(x.shape) for x in (queries, keys, values)) < 2:
        builder.refuse("attention needs a sequence of vectors; check --input-shape")
    keys, values = (_for_each_head(builder, x, queries) for x in (keys, values))
    product = builder.matmul(queries, builder.rearrange(keys, lambda positions: positions.mT))
    scores: Scores = (
        builder.affine(product, divisor=float(queries.shape[-1]), eps=0.0)
        if scale is None
        else builder.affine(product, scale=scale)
    )
    for mask in masks:
        scores = (hide if mask.dtype == torch.bool else add_bias)(builder, scores, mask)
    return builder.matmul(softmax(builder, scores, -1), values)


def _for_each_head(builder: Builder, x: Value, queries: Value) -> Value:
    if min(len(x.shape), len(queries.shape)) < 3 or not 1 < x.shape[-3] < queries.shape[-3]:
        return x
    copies = queries.shape[-3] // x.shape[-3]
    return moves.rearrange(builder, x, lambda positions: positions.repeat_interleave(copies, -3))
