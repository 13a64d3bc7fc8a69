"""A chunk of rows on its way back, and the moves of its coefficients through linear nodes.

A chunk has R rows for each of G samples. Its coefficients have the shape (G, R, entries), where the entries
are those of a part of a node (see `windows`). A table holds one number for each sample of the whole pass
and each entry of a node. Convolutions leave the rows innermost in memory, so that each tap is one long
vector.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown.windows import Live, Part, Window, is_matrix
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.graph import Node


@dataclass(frozen=True)
class Rows:
    """The rows `ids` (G, R), out of `count` for each sample, of the `samples` (G,).

    `live` has, for each sparse ReLU, distinct entries (G, k) that include all of each sample's live ones.
    """

    samples: Tensor
    ids: Tensor
    count: int
    live: Mapping[int, Tensor]

    def read(self, part: Part, *tables: Tensor) -> list[Tensor]:
        """Each table (B, *shape) at the rows' samples and that part: (G, 1, entries)."""
        return [self.cut(part, table.reshape(len(table), -1), self.samples[:, None]) for table in tables]

    def read_slots(self, part: Part, table: Tensor) -> Tensor:
        """A table (B, slots, entries) at each row's slot: (G, R, entries). Neighbouring rows share a slot."""
        slots = self.samples[:, None] * table.shape[1] + self.ids * table.shape[1] // self.count
        return self.cut(part, table.flatten(0, 1), slots)

    def cut(self, part: Part, matrix: Tensor, lines: Tensor) -> Tensor:
        """The lines (G, n) of a matrix whose columns are a node's entries, at that part: (G, n, entries)."""
        if isinstance(part, Window):
            matrix = matrix.unflatten(1, (part.channels, *part.space))[:, :, *part.slices]
        chosen = matrix.index_select(0, lines.flatten()).reshape(*lines.shape, -1)
        return chosen.gather(2, self._index(part, chosen)) if isinstance(part, Live) else chosen

    def widened(self, a: Tensor, old: Part, new: Part, size: int) -> Tensor:
        """The same coefficients in a part that holds the old one, of a node with `size` entries."""
        if old is None or old == new:
            return a
        if isinstance(old, Live):
            return a.new_zeros(*a.shape[:2], size).scatter_(2, self._index(old, a), a)
        starts, stops = (
            (new.start, new.stop) if isinstance(new, Window) else ((0,) * len(old.space), old.space)
        )
        margins = [0, 0, 0, 0]
        for start, stop, first, last in reversed(list(zip(old.start, old.stop, starts, stops, strict=True))):
            margins += [start - first, last - stop]
        return (
            F.pad(a.permute(2, 0, 1).unflatten(0, (-1, *old.size)), margins).flatten(0, -3).permute(1, 2, 0)
        )

    def _index(self, part: Live, like: Tensor) -> Tensor:
        return self.live[part.relu][:, None].expand(-1, like.shape[1], -1)


def dot(a: Tensor, table: Tensor) -> Tensor:
    """Each row's sum of products with what `Rows.read` or `Rows.read_slots` gave: (G, R)."""
    return (table @ a.mT)[:, 0] if table.shape[1] == 1 else (a * table).sum(2)


def through_adjoint(node: Node[Any], a: Tensor, rows: Rows, part: Part, earlier: Part) -> tuple[Tensor, ...]:
    """From coefficients on `part` of a linear node to those on `earlier` of each input, as all below do."""
    moved = linear.adjoint(node, a.reshape(-1, *node.shape))
    return tuple(each.reshape(*a.shape[:2], -1) for each in moved)


def through_dense(
    node: Node[ops.Dense], a: Tensor, rows: Rows, part: Part, earlier: Part
) -> tuple[Tensor, ...]:
    if not is_matrix(node) or (part is None and earlier is None):
        return through_adjoint(node, a, rows, part, earlier)
    if isinstance(part, Live):
        return (a @ rows.cut(earlier, node.op.weight, rows.live[part.relu]),)
    assert isinstance(earlier, Live)
    return (a @ rows.cut(None, node.op.weight.T, rows.live[earlier.relu]).mT,)


def through_unchanged(
    node: Node[Any], a: Tensor, rows: Rows, part: Part, earlier: Part
) -> tuple[Tensor, ...]:
    return (a,) * len(node.inputs)


def through_affine(node: Node[ops.Affine], a: Tensor, rows: Rows, part: Part, earlier: Part) -> tuple[Tensor]:
    gain = linear.gain(node.op).expand(node.shape).reshape(1, -1)
    return (a * rows.cut(part, gain, torch.zeros_like(rows.samples)[:, None]),)


def through_conv(
    node: Node[ops.Conv], a: Tensor, rows: Rows, part: Part, earlier: Part
) -> tuple[Tensor, ...]:
    op = node.op
    if isinstance(part, Window) and isinstance(earlier, Window):
        axes = zip(op.padding, part.start, op.stride, earlier.start, strict=True)
        node = replace(
            node,
            op=replace(op, padding=tuple(before - at * step + first for before, at, step, first in axes)),
            input_shapes=((1, earlier.channels, *earlier.size),),
            shape=(1, part.channels, *part.size),
        )
    # Autograd is slow through sums that are made in place.
    if a.requires_grad or node.shape[0] != 1 or op.circular:
        return through_adjoint(node, a, rows, None, None)
    return (_spread_taps(node, a),)


def _spread_taps(node: Node[ops.Conv], a: Tensor) -> Tensor:
    """A zero-padded convolution's adjoint: a matrix product for each line of taps, added into place."""
    op, (_, channels, *space), outputs = node.op, node.input_shapes[0], node.shape[2:]
    count = a.shape[0] * a.shape[1]
    columns = a.permute(2, 0, 1).reshape(op.groups, len(op.weight) // op.groups, -1)
    # (lines, groups, taps in a line × inputs, outputs)
    weight = op.weight.reshape(
        op.groups, -1, op.weight.shape[1], op.weight[0, 0, ..., 0].numel(), op.weight.shape[-1]
    )
    lines = weight.permute(3, 0, 4, 2, 1).flatten(2, 3)
    axes = zip(op.weight.shape[2:], op.dilation, op.padding, op.stride, outputs, space, strict=True)
    *leading, last = (
        [_overlap(tap * gap - pad, step, length, size) for tap in range(taps)]
        for taps, gap, pad, step, length, size in axes
    )
    total = a.new_zeros(op.groups, channels // op.groups, *space, count)
    for matrix, line in zip(lines, itertools.product(*leading), strict=True):
        products = (matrix @ columns).view(op.groups, len(last), -1, *outputs, count)
        for product, overlap in zip(products.unbind(1), last, strict=True):
            sources, targets = zip(*line, overlap, strict=True)
            total[:, :, *targets].add_(product[:, :, *sources])
    return total.view(-1, *a.shape[:2]).permute(1, 2, 0)


def _overlap(offset: int, step: int, outputs: int, inputs: int) -> tuple[slice, slice]:
    """The outputs j for which step·j + offset is an input, and those inputs."""
    first, stop = max(-(offset // step), 0), min((inputs - 1 - offset) // step + 1, outputs)
    if stop <= first:
        return slice(0), slice(0)
    return slice(first, stop), slice(first * step + offset, (stop - 1) * step + offset + 1, step)
