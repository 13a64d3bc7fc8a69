"""A chunk of rows on its way back, and the moves of its coefficients through linear nodes.

A chunk has R rows for each of G samples. Its coefficients have the shape (G, R, entries), where the entries
are those of a part of a node (see `windows`). A table holds one number for each sample of the whole pass
and each entry of a node. Convolutions leave the rows innermost in memory, so that each tap is one long
vector.
"""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown.windows import Live, Part, Window, is_matrix
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.graph import Node
from certgsvd.core.graph.ops import Shape

_shifted_weights: WeakKeyDictionary[ops.Conv, Any] = WeakKeyDictionary()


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
    op, (images, channels, *space) = node.op, node.input_shapes[0]
    outputs, padding = node.shape[2:], op.padding
    if isinstance(part, Window) and isinstance(earlier, Window):
        axes = zip(padding, part.start, op.stride, earlier.start, strict=True)
        padding = tuple(before - at * step + first for before, at, step, first in axes)
        space, outputs = list(earlier.size), part.size
    # Autograd is slow through sums that are made in place.
    if not (a.requires_grad or images != 1 or op.circular):
        return (_spread_phases(op, a, outputs, space, padding),)
    cut = replace(node, input_shapes=((images, channels, *space),), shape=(*node.shape[:2], *outputs))
    return through_adjoint(replace(cut, op=replace(op, padding=padding)), a, rows, None, None)


def _spread_phases(op: ops.Conv, a: Tensor, outputs: Shape, space: Sequence[int], padding: Shape) -> Tensor:
    """A zero-padded convolution's adjoint, as a few long matrix products that are added into place.

    Output j reaches the padded input stride·(j + shift) + phase. Each shift is one product for all phases.
    On a grid with room for the largest shift, it is one offset in memory.
    """
    phases, shifts, matrices = _by_shift(op)
    grid = [length + most - 1 for length, most in zip(outputs, shifts, strict=True)]
    count, margins = math.prod(a.shape[:2]), [end for most in shifts[:0:-1] for end in (0, most - 1)]
    columns = F.pad(a.permute(2, 0, 1).reshape(-1, *outputs, count), [0, 0, *margins])
    columns = columns.reshape(op.groups, len(op.weight) // op.groups, -1)
    pitches = [count * math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    length = grid[0] * pitches[0]
    total = a.new_zeros(op.groups, op.weight.shape[1] * math.prod(phases), length + pitches[0])
    for shift, matrix in matrices:
        total.narrow(2, sum(map(operator.mul, shift, pitches)), columns.shape[2]).baddbmm_(matrix, columns)
    spread = total[..., :length].view(-1, *phases, *grid, count)
    axes = zip(phases, padding, op.stride, grid, space, strict=True)
    overlaps = [[(at, *_overlap(at - before, *rest)) for at in range(n)] for n, before, *rest in axes]
    covered = [sum(source.stop - source.start for _, source, _ in along) for along in overlaps]
    moved = (a.new_empty if covered == list(space) else a.new_zeros)(len(spread), *space, count)
    for each in itertools.product(*overlaps):
        phase, sources, targets = zip(*each, strict=True)
        moved[:, *targets] = spread[:, *phase, *sources]
    return moved.view(-1, *a.shape[:2]).permute(1, 2, 0)


def _by_shift(op: ops.Conv) -> tuple[list[int], list[int], list[tuple[Shape, Tensor]]]:
    """The phases and shifts along each axis, and each shift's matrix (groups, inputs × phases, outputs)."""
    if op not in _shifted_weights:
        reach = [(taps - 1) * gap + 1 for taps, gap in zip(op.weight.shape[2:], op.dilation, strict=True)]
        phases = list(map(min, op.stride, reach))
        shifts = [math.ceil(length / step) for length, step in zip(reach, op.stride, strict=True)]
        dilated = op.weight.new_zeros(*op.weight.shape[:2], *map(operator.mul, shifts, phases))
        dilated[:, :, *map(slice, [0] * len(reach), reach, op.dilation)] = op.weight
        axes = zip(reach, op.dilation, op.stride, strict=True)
        used = [sorted({at // step for at in range(0, length, gap)}) for length, gap, step in axes]
        matrices = []
        for shift in itertools.product(*used):
            block = dilated[:, :, *(slice(at * n, (at + 1) * n) for at, n in zip(shift, phases, strict=True))]
            matrices.append((shift, block.flatten(1).unflatten(0, (op.groups, -1)).mT.contiguous()))
        _shifted_weights[op] = phases, shifts, matrices
    return _shifted_weights[op]


def _overlap(offset: int, step: int, outputs: int, inputs: int) -> tuple[slice, slice]:
    """The outputs j for which step·j + offset is an input, and those inputs."""
    first, stop = max(-(offset // step), 0), min((inputs - 1 - offset) // step + 1, outputs)
    if stop <= first:
        return slice(0, 0), slice(0, 0)
    return slice(first, stop), slice(first * step + offset, (stop - 1) * step + offset + 1, step)
