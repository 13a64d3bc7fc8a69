"""Rearrangements that look through earlier ones, so that a bound pays only for what is really read."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from certgsvd.core.graph import ops
from certgsvd.frontends.builder import Builder, Value


def positions_of(x: Value) -> Tensor:
    return torch.arange(1, x.size + 1).reshape(x.shape)


def origin(builder: Builder, x: Value, positions: Tensor) -> tuple[Value, Tensor]:
    """The earliest node that holds all these entries of x, and their positions there.

    Positions count from 1, and 0 stands for a zero that is filled in.
    """
    while isinstance(x.op, ops.Reshape | ops.Gather | ops.Concat):
        part = 0
        if isinstance(x.op, ops.Gather):
            positions = _looked_up(x.op.index + 1, positions)
        elif isinstance(x.op, ops.Concat):
            if (found := _within_one_part(x, positions)) is None:
                break
            part, positions = found
        x = builder.source(x, part)
    return x, positions


def take(builder: Builder, x: Value, positions: Tensor) -> Value:
    """The entries of x at these positions."""
    source, found = origin(builder, x, positions)
    return builder.rearrange(source, lambda _: found)


def rearrange(builder: Builder, x: Value, move: Callable[[Tensor], Tensor]) -> Value:
    """`Builder.rearrange`; but what lies within one part of a concatenation is read from that part."""
    moved = move(positions_of(x))
    builder.check_size(moved.shape)
    joined = x
    while isinstance(joined.op, ops.Reshape | ops.Gather):
        joined = builder.source(joined)
    if isinstance(joined.op, ops.Concat):
        source, found = origin(builder, x, moved)
        if source is not joined:
            return builder.rearrange(source, lambda _: found)
    return builder.rearrange(x, lambda own: _looked_up(own, moved))


def concat(builder: Builder, parts: Sequence[Value], axis: int) -> Value:
    """`Builder.concat`; but pieces of one tensor that do not overlap make one rearrangement of it."""
    joined = builder.concat(parts, axis)
    sources, positions = zip(*(origin(builder, part, positions_of(part)) for part in parts), strict=True)
    if len(parts) == 1 or len(set(sources)) > 1:
        return joined
    found = torch.cat(positions, axis)
    overlap = (torch.bincount(found.flatten())[1:] > 1).any()
    return joined if overlap else builder.rearrange(sources[0], lambda _: found)


def stack(builder: Builder, parts: Sequence[Value], axis: int) -> Value:
    shapes = [torch.empty(part.shape, device="meta").unsqueeze(axis).shape for part in parts]
    return concat(builder, list(map(builder.reshape, parts, shapes)), axis)


def select(builder: Builder, x: Value, axis: int, index: int) -> Value:
    return take(builder, x, positions_of(x).select(axis, index))


def reduced_rows(builder: Builder, x: Value, axes: Sequence[int], keepdim: bool) -> tuple[Tensor, list[int]]:
    """For a reduction over these axes: a row of positions for each result, and the results' shape."""
    reduced = builder.axes(x, axes)
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    shape = [n if axis in kept else 1 for axis, n in enumerate(x.shape) if keepdim or axis in kept]
    return positions_of(x).permute([*kept, *reduced]).reshape(math.prod(shape), -1), shape


def as_value(builder: Builder, x: Value | Tensor) -> Value:
    """A constant as a node, for an op whose operands must all be computed."""
    if not isinstance(x, Tensor):
        return x
    builder.check_size(x.shape)
    zeros = builder.rearrange(builder.input, lambda _: torch.zeros(x.shape, dtype=torch.int64))
    return builder.affine(zeros, shift=x) if x.any() else zeros


def _looked_up(table: Tensor, positions: Tensor) -> Tensor:
    return torch.where(positions > 0, table.reshape(-1)[positions - 1], 0)


def _within_one_part(x: Value, positions: Tensor) -> tuple[int, Tensor] | None:
    """Which part of the concatenation holds all the positions, and where, if one does."""
    read = positions > 0
    if not read.any():
        return None
    inner, length = torch.Size(x.shape[x.op.axis + 1 :]).numel(), x.shape[x.op.axis]
    flat = positions - 1
    along = flat // inner % length
    first, last, start = int(along[read].min()), int(along[read].max()), 0
    for part, shape in enumerate(x.input_shapes):
        own = shape[x.op.axis]
        if start <= first and last < start + own:
            moved = (flat // (inner * length) * own + along - start) * inner + flat % inner
            return part, torch.where(read, moved + 1, 0)
        start += own
    return None
