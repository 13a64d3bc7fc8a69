"""Maxima, minima and sorting of computed tensors, as linear maps around |·| (lemma `sorted-pair`).

A pair (a, b) becomes its mean s and half difference d, then (s, |d|), then (s − |d|, s + |d|). The two
maps have the norms 1/√2 and √2, so the block rules give 1, and an ellipsoid passes through.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from certgsvd.core.graph import ops
from certgsvd.frontends import moves
from certgsvd.frontends.builder import Builder, Value

MAX_GROUP_SIZE = 4096


def min_max(builder: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """The smaller and the larger of two tensors. Asked again for the same two, it adds no node."""
    a, b = builder.broadcast(a, b.shape), builder.broadcast(b, a.shape)
    key = frozenset(_identity(builder, x) for x in (a, b))
    if key not in builder.comparisons:
        pairs = _compared(builder, moves.stack(builder, (a, b), -1), torch.tensor(-1.0))
        builder.comparisons[key] = moves.select(builder, pairs, -1, 0), moves.select(builder, pairs, -1, 1)
    return builder.comparisons[key]


def sort(builder: Builder, x: Value, axis: int, descending: bool = False) -> Value:
    axis = builder.axis(x, axis)
    length = x.shape[axis]
    if length > MAX_GROUP_SIZE:
        builder.refuse(
            f"it sorts {length:,} entries, past the limit of {MAX_GROUP_SIZE:,}; use smaller groups"
        )
    rows = moves.positions_of(x).movedim(axis, -1)
    for pairs in _rounds(length):
        # An entry that sits this round out is paired with a zero, and its slope of 1 swaps nothing.
        idle = sorted(set(range(length)) - {place for pair in pairs for place in pair})
        places = torch.tensor([*pairs, *((place, length) for place in idle)])
        slopes = torch.tensor([-1.0] * len(pairs) + [1.0] * len(idle))
        x = _compared(
            builder, moves.take(builder, x, torch.nn.functional.pad(rows, (0, 1))[..., places]), slopes
        )
        rows = moves.positions_of(x).flatten(-2)[..., places.flatten().argsort()[:length]]
    return moves.take(builder, x, (rows.flip(-1) if descending else rows).movedim(-1, axis))


def both_signs(builder: Builder, parts: Sequence[Value], axis: int) -> Value | None:
    """The concatenation of relu(x) and relu(−x), if that is what the parts are: x sorted against 0."""
    if len(parts) != 2 or not all(isinstance(p.op, ops.Activation) and p.op.kind == "relu" for p in parts):
        return None
    x, negated = map(builder.source, parts)
    op = negated.op
    if not isinstance(op, ops.Affine) or negated.inputs != (x.index,) or op.eps is not None:
        return None
    if op.center.any() or op.shift.any() or (op.scale != -op.divisor).any():
        return None
    with_zeros = moves.take(builder, x, torch.nn.functional.pad(moves.positions_of(x)[..., None], (0, 1)))
    pairs = builder.affine(
        _compared(builder, with_zeros, torch.tensor(-1.0)), scale=torch.tensor([-1.0, 1.0])
    )
    return moves.concat(builder, [moves.select(builder, pairs, -1, side) for side in (1, 0)], axis)


def _compared(builder: Builder, pairs: Value, slopes: Tensor) -> Value:
    """The last axis, of length 2, in rising order where the slope is −1, and unchanged where it is 1."""
    halves = builder.dense(pairs, torch.tensor([[0.5, 0.5], [-0.5, 0.5]]))
    folded = builder.activation(halves, "leaky_relu", torch.stack([torch.ones_like(slopes), slopes], -1))
    return builder.dense(folded, torch.tensor([[1.0, -1.0], [1.0, 1.0]]))


def _identity(builder: Builder, x: Value) -> tuple[int, tuple[int, ...], bytes]:
    source, positions = moves.origin(builder, x, moves.positions_of(x))
    return source.index, x.shape, positions.numpy().tobytes()


def _rounds(length: int) -> Iterator[list[tuple[int, int]]]:
    """Batcher's odd-even merge sort: rounds of disjoint pairs, each to be put in order."""
    for level in range((length - 1).bit_length()):
        run = 2**level
        for gap in (run >> step for step in range(level + 1)):
            pairs = [
                (low, low + gap)
                for start in range(gap % run, length - gap, 2 * gap)
                for low in range(start, min(start + gap, length - gap))
                if low // (2 * run) == (low + gap) // (2 * run)
            ]
            if pairs:
                yield pairs
