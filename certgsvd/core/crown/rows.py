"""A chunk of rows on its way back, and the moves of its coefficients through linear nodes.

Coefficients have the shape (samples, rows, entries), where the entries are a node's or a window's.
Convolutions leave them with the rows innermost in memory, which makes every tap one long vector.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown.windows import Window, window_before
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.graph import Node

# With fewer rows, copying a sample's weights costs more than it saves.
SKIP_ZEROS_FROM = 16


@dataclass
class Rows:
    """The rows `ids` (G, R), out of `count` for each sample, of the `samples` (G,).

    `anchors` holds, for each spatial axis of the target, the position (G, R) of each row's entry.
    """

    samples: Tensor
    ids: Tensor
    count: int
    anchors: tuple[Tensor, ...] = ()
    _places: dict[Window, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def places(self, window: Window) -> tuple[Tensor, Tensor]:
        """Each position's flat index in the space, and whether it is no padding: (positions, G, R)."""
        if window not in self._places:
            flat = torch.zeros_like(self.ids)[None]
            inside = flat == 0
            for anchor, length, size, scale, shift in zip(
                self.anchors, window.space, window.size, window.scale, window.shift, strict=True
            ):
                at = anchor * scale + torch.arange(shift, shift + size, device=flat.device)[:, None, None]
                flat = (flat[:, None] * length + at.clamp(0, length - 1)).flatten(0, 1)
                inside = (inside[:, None] & ((at >= 0) & (at < length))).flatten(0, 1)
            self._places[window] = flat, inside
        return self._places[window]

    def pick(self, window: Window, table: Tensor, owners: Tensor | int) -> Tensor:
        """A table (owners, entries) at each row's owner and window: (G, R, entries)."""
        by_channel = table.reshape(len(table), window.channels, -1).transpose(0, 1)
        index = self.places(window)[0] + owners * by_channel.shape[2]
        picked = by_channel.flatten(1).gather(1, index.view(1, -1).expand(window.channels, -1))
        return picked.view(-1, *self.ids.shape).permute(1, 2, 0)

    def read(self, window: Window | None, *tables: Tensor) -> list[Tensor]:
        """Each table (B, *shape) at the rows' entries: (G, 1 or R, entries)."""
        chosen = [table.reshape(len(table), -1).index_select(0, self.samples) for table in tables]
        if window is None:
            return [table[:, None] for table in chosen]
        owners = torch.arange(len(self.samples), device=self.samples.device)[:, None]
        return [self.pick(window, table, owners) for table in chosen]

    def read_slots(self, window: Window | None, table: Tensor) -> Tensor:
        """A table (B, slots, entries) at each row's slot. Neighbouring rows share a slot."""
        slots = self.samples[:, None] * table.shape[1] + self.ids * table.shape[1] // self.count
        if window is None:
            return table.flatten(0, 1).index_select(0, slots.flatten()).view(*slots.shape, -1)
        starts = torch.arange(window.channels, device=slots.device) * math.prod(window.space)
        index = starts[:, None, None, None] + (self.places(window)[0] + slots * table.shape[2])
        return table.flatten().gather(0, index.flatten()).view(-1, *slots.shape).permute(1, 2, 0)

    def reframe(self, a: Tensor, old: Window | None, new: Window | None) -> Tensor:
        """The same coefficients in a window that holds the old one."""
        if old is None or old == new:
            return a
        a = a.permute(2, 0, 1)
        if new is None:
            whole = a.new_zeros(old.channels, math.prod(old.space), *self.ids.shape)
            a = a.unflatten(0, (old.channels, -1))
            return whole.scatter_add_(1, self.places(old)[0].expand_as(a), a).flatten(0, 1).permute(1, 2, 0)
        margins = [0, 0, 0, 0]
        for at, size, start, length in reversed(
            list(zip(old.shift, old.size, new.shift, new.size, strict=True))
        ):
            margins += [at - start, start + length - at - size]
        return F.pad(a.unflatten(0, (-1, *old.size)), margins).flatten(0, -3).permute(1, 2, 0)


def dot(a: Tensor, table: Tensor) -> Tensor:
    """Each row's sum of products with what `Rows.read` gave: (G, R)."""
    return (table @ a.mT)[:, 0] if table.shape[1] == 1 else (a * table).sum(2)


def through_adjoint(node: Node[Any], a: Tensor, rows: Rows, window: Window | None) -> tuple[Tensor, ...]:
    moved = linear.adjoint(node, a.reshape(-1, *node.shape))
    return tuple(part.reshape(*a.shape[:2], -1) for part in moved)


def through_dense(node: Node[ops.Dense], a: Tensor, rows: Rows, window: Window | None) -> tuple[Tensor, ...]:
    """The adjoint, without the terms that are 0 in all of a sample's rows, as those of dead neurons are."""
    weight = node.op.weight
    # Finding the zeros would make a GPU wait, and dropping them would drop their gradients.
    if node.size != len(weight) or a.shape[1] < SKIP_ZEROS_FROM or a.is_cuda or a.requires_grad:
        return through_adjoint(node, a, rows, window)
    sizes = a.abs().sum(1)
    count = int((sizes != 0).sum(1).max())
    if 4 * count > 3 * len(weight):
        return through_adjoint(node, a, rows, window)
    used = (sizes == 0).to(torch.uint8).argsort(dim=1, stable=True)[:, :count]
    kept = weight.index_select(0, used.flatten()).view(len(a), count, weight.shape[1])
    return (a.gather(2, used[:, None].expand(-1, a.shape[1], -1)) @ kept,)


def through_unchanged(node: Node[Any], a: Tensor, rows: Rows, window: Window | None) -> tuple[Tensor, ...]:
    return (a,) * len(node.inputs)


def through_affine(node: Node[ops.Affine], a: Tensor, rows: Rows, window: Window | None) -> tuple[Tensor]:
    gain = linear.gain(node.op).expand(node.shape).reshape(-1)
    return (a * (gain if window is None else rows.pick(window, gain[None], 0)),)


def through_conv(node: Node[ops.Conv], a: Tensor, rows: Rows, window: Window | None) -> tuple[Tensor, ...]:
    earlier = window_before(node, window)
    if window is not None and earlier is not None:
        node = replace(
            node,
            op=replace(node.op, padding=(0,) * len(window.size)),
            input_shapes=((1, earlier.channels, *earlier.size),),
            shape=(1, window.channels, *window.size),
        )
    # Torch's own kernel is quick in float32 only.
    by_taps = a.dtype == torch.float64 and node.shape[0] == 1 and not node.op.circular
    moved = _spread_taps(node, a) if by_taps else through_adjoint(node, a, rows, None)[0]
    if earlier is None:
        return (moved,)
    inside = rows.places(earlier)[1].permute(1, 2, 0)[:, :, None].to(a.dtype)
    return (moved.unflatten(2, (earlier.channels, -1)).mul_(inside).flatten(2),)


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
