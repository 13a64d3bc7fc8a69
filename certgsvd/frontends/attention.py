"""Attention, in the form that the dedicated bound recognises."""

import torch
from torch import Tensor

from certgsvd.frontends import moves
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.masks import add_bias, hide, softmax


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
    scores = (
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
