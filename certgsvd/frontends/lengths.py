"""Euclidean lengths, also those spelled out as the root of a sum of squares (lemma `spelled-length`)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from certgsvd.core.graph import ops
from certgsvd.frontends import moves
from certgsvd.frontends.builder import Builder, Value

# An op that scales a sum of squares, and the shift that it must have.
Gain = tuple[ops.Affine, float]


class NotALength(Exception):
    """What is under a root is no sum of squares."""


def length(builder: Builder, x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    rows, shape = moves.reduced_rows(builder, x, axes, keepdim)
    return builder.reshape(builder.length(moves.take(builder, x, rows)), shape)


def root(builder: Builder, total: Value) -> Value:
    """√total, where total is a positive multiple of sums of squares, plus at most one number."""
    eps = 0.0
    if isinstance(total.op, ops.Affine) and total.op.shift.numel() == 1:
        eps = float(total.op.shift)
    if eps < 0:
        raise NotALength
    return builder.reshape(builder.length(_terms(builder, total, eps), eps), total.shape)


def _terms(builder: Builder, total: Value, eps: float, later: Sequence[Gain] = ()) -> Value:
    """Along a new last axis, the numbers whose squares add up to total − eps times the `later` gains."""
    steps, square = [], total
    while isinstance(square.op, ops.Affine | ops.Dense | ops.Reshape | ops.Gather):
        steps.append(square)
        square = builder.source(square)
    gains = [(step.op, eps * (step is total)) for step in reversed(steps) if isinstance(step.op, ops.Affine)]
    gains += later
    # For each entry, `windows` has the positions in x whose squares it sums.
    if isinstance(square.op, ops.Add):
        # All gains go next to the squares, where the bound on float32 execution limits their product.
        x = builder.concat([_terms(builder, builder.source(square, side), 0.0, gains) for side in (0, 1)], -1)
        windows = moves.positions_of(x)
    elif isinstance(square.op, ops.Multiply) and len(set(square.inputs)) == 1:
        x = builder.source(square)
        for gain in gains:
            x = _times_root(builder, x, *gain)
        windows = moves.positions_of(x)[..., None]
    else:
        raise NotALength
    for step in reversed(steps):
        if not isinstance(step.op, ops.Affine):
            windows = _carried(builder, step, windows)
    return moves.take(builder, x, windows)


def _times_root(builder: Builder, x: Value, op: ops.Affine, shift: float) -> Value:
    """x times the root of the op's gain, exactly: √(s/d) = s/√s/√d."""
    uniform = op.eps is None and op.scale.numel() == op.divisor.numel() == 1
    if not (uniform and op.scale > 0 and op.divisor > 0 and (op.shift == shift).all()) or op.center.any():
        raise NotALength
    scale, divisor = float(op.scale), float(op.divisor)
    x = x if scale == 1 else builder.affine(x, scale=scale, divisor=scale, eps=0.0)
    return x if divisor == 1 else builder.affine(x, divisor=divisor, eps=0.0)


def _carried(builder: Builder, step: Value, windows: Tensor) -> Tensor:
    op, terms = step.op, windows.shape[-1]
    if isinstance(op, ops.Reshape):
        return windows.reshape(*step.shape, terms)
    if isinstance(op, ops.Gather):
        builder.check_size((*step.shape, terms))
        return windows.reshape(-1, terms)[op.index] * (op.index >= 0)[..., None]
    if op.bias is not None or not ((op.weight == 0) | (op.weight == 1)).all():
        raise NotALength
    read, places = op.weight.topk(max(int(op.weight.sum(1).max()), 1))
    builder.check_size((*step.shape, terms, places.shape[1]))
    summed = windows.movedim(op.axis, -1)[..., places] * read.to(torch.int64)
    return summed.movedim(-2, op.axis).flatten(-2)
