"""Convolutional layers moved onto circular grids, where frequencies decouple (lemma `frequency-embedding`).

A tensor fills the first positions of its grid. It is *clean* if its Δ is 0 on the others.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from certgsvd.core.ellipsoids.sectors import Builder, Sector, between_slopes, scaling
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import kernels, linear, ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Shape
from certgsvd.core.lipschitz.chains import chain_norm
from certgsvd.core.lipschitz.rules import Ranges, feeds_max_pool, slopes_on, steepest, windows_per_entry
from certgsvd.core.rigor.scalar import UpperBound


def embed(graph: Graph, start: int, stop: int, ranges: Ranges) -> Builder:
    """The relaxed nodes between two cuts. ProofFailure if they are not all convolutional."""
    while start < stop and isinstance(graph.nodes[start + 1].op, ops.Reshape) and start + 1 in graph.cuts:
        start += 1
    first, nodes = graph.nodes[start], graph.nodes[start + 1 : stop + 1]
    if not nodes or not 3 <= len(first.shape) <= 5 or first.shape[0] != 1:
        _unfit(first)
    # In x − Kᵀσ(Kx), the two terms cancel only if the skip reads the same masked x as K does.
    masks_skips = any(isinstance(node.op, ops.ConvTranspose) for node in nodes)
    nodes = tuple(map(kernels.as_convolution, nodes))
    grids = _grids(graph, first, nodes)
    builder = Builder((*first.shape[:2], *grids[start]), graph.device)
    placed, clean = {start: builder.nodes[0]}, {start}
    padded = {node.inputs[0] for node in nodes if _reads_padding(node)}
    masked = dict(placed)
    for node in nodes:
        inputs, box = [placed[source] for source in node.inputs], ranges.get(node.inputs[0])
        shape, groups = (*node.shape[:2], *grids[node.index]), _channels(node)
        op, is_clean = node.op, clean.issuperset(node.inputs)
        if isinstance(op, ops.Conv):
            inputs = [masked[node.inputs[0]]] if _reads_padding(node) else inputs
            op, is_clean = dataclasses.replace(op, circular=True), False
        elif feeds_max_pool(graph, node) and node.index < stop:
            op = scaling(_over_space(torch.amax, steepest(node, box)))
        elif isinstance(op, ops.Activation):
            least, most = slopes_on(node, box)
            least, most = _over_space(torch.amin, least), _over_space(torch.amax, most)
            if shape != node.shape:
                least, most = least.clamp(max=0), most.clamp(min=0)
            op, is_clean = between_slopes(str(node.index), groups, least, most), True
        elif _acts_within_channels(node):
            radius = torch.tensor(float(_channel_bound(node, graph.device)), dtype=torch.float64)
            op, is_clean = Sector(str(node.index), groups, None, radius), True
        elif isinstance(op, ops.Affine):
            op = dataclasses.replace(op, center=_no_offset(op), shift=_no_offset(op))
        placed[node.index] = masked[node.index] = builder.add(node.name, op, inputs, shape)
        if is_clean or shape == node.shape:
            clean.add(node.index)
        elif node.index in padded:
            # One mask for all readers, and at once: later, a stride may have left this grid behind.
            masked[node.index] = builder.add(node.name, _mask(node), [placed[node.index]], shape)
            if masks_skips:
                placed[node.index] = masked[node.index]
    return builder


def crop(builder: Builder, original: Node[Any]) -> None:
    """Append the node that takes the original tensor back off its grid."""
    on_grid = builder.nodes[-1]
    index = torch.arange(on_grid.size).view(on_grid.shape)[tuple(map(slice, original.shape))]
    builder.add(original.name, ops.Gather(index.contiguous()), [on_grid], original.shape)


def _unfit(node: Node[Any]) -> NoReturn:
    raise ProofFailure(f"layer '{node.name}' has no frequency form")


def _channels(node: Node[Any]) -> Shape:
    return (*node.shape[:2], *[1] * (len(node.shape) - 2))


def _over_space(extreme: Any, values: Tensor) -> Tensor:
    return extreme(values, tuple(range(2, values.ndim)), keepdim=True)


def _no_offset(op: ops.Affine) -> Tensor:
    return op.shift.new_zeros((1,) * op.shift.ndim)


def _mask(node: Node[Any]) -> Sector:
    ends = torch.tensor([0.0, 1.0], dtype=torch.float64)
    return between_slopes(f"{node.index}.mask", _channels(node), ends[0], ends[1])


def _reads_padding(node: Node[Any]) -> bool:
    if not isinstance(node.op, ops.Conv):
        return False
    offsets = kernels.offsets_of(node.op)
    last = (torch.tensor(node.shape[2:]) - 1) * torch.tensor(node.op.stride) + offsets.amax(0)
    return bool((offsets < 0).any() or (last >= torch.tensor(node.input_shapes[0][2:])).any())


def _acts_within_channels(node: Node[Any]) -> bool:
    """Whether each output channel depends on that input channel alone, in a way that varies over space."""
    op, source = node.op, node.input_shapes[0]
    if len(source) != len(node.shape) or source[:2] != node.shape[:2]:
        return False
    if isinstance(op, ops.Gather):
        own = torch.arange(source[1], device=op.index.device).view(_channels(node))
        return bool(((op.index < 0) | (op.index // math.prod(source[2:]) == own)).all())
    if isinstance(op, ops.Affine):
        return math.prod(linear.gain(op).shape[2:]) > 1
    return isinstance(op, ops.MaxPool) or (isinstance(op, ops.Dense) and op.axis >= 2)


def _same_everywhere(node: Node[Any]) -> bool:
    """Whether the node works on each position alone, in a way that the grid can copy."""
    if isinstance(node.op, ops.Concat):
        return node.op.axis == 1
    return isinstance(node.op, ops.Activation | ops.Affine | ops.Add) and not _acts_within_channels(node)


def _channel_bound(node: Node[Any], device: torch.device) -> UpperBound:
    return chain_norm([node], device) if node.is_linear else UpperBound.of(windows_per_entry(node)).sqrt()


def _grids(graph: Graph, first: Node[Any], nodes: Sequence[Node[Any]]) -> dict[int, Shape]:
    """Each node's grid: one grid, divided at each stride, until a block within channels restarts it."""
    unit, cuts = (1,) * (len(first.shape) - 2), set(graph.cuts)
    # For each node: the node that started its grid, and the total stride since.
    origins = {first.index: (first.index, unit)}
    needs = defaultdict(list, {first.index: [(unit, first.shape[2:])]})
    for node in nodes:
        op, (origin, stride), need = node.op, origins[node.inputs[0]], node.shape[2:]
        if isinstance(op, ops.Conv):
            stride, need = (
                tuple(a * b for a, b in zip(stride, op.stride, strict=True)),
                kernels.least_grid(node),
            )
        elif _acts_within_channels(node) and {node.index, *node.inputs} <= cuts:
            origin, stride = node.index, unit
        elif not _same_everywhere(node) or len({origins[source] for source in node.inputs}) > 1:
            _unfit(node)
        origins[node.index] = origin, stride
        needs[origin].append((stride, need))
    finest = {origin: _least_common_grid(entries) for origin, entries in needs.items()}
    grids = {
        index: tuple(size // step for size, step in zip(finest[origin], stride, strict=True))
        for index, (origin, stride) in origins.items()
    }
    for node in nodes:
        if isinstance(node.op, ops.Conv) and node.op.circular and grids[node.index] != node.shape[2:]:
            _unfit(node)
    return grids


def _least_common_grid(needs: Sequence[tuple[Shape, Shape]]) -> Shape:
    """The least grid that every stride divides into at least the size that goes with it."""
    grid = []
    for axis in range(len(needs[0][0])):
        step = math.lcm(*(stride[axis] for stride, _ in needs))
        grid.append(-(-max(stride[axis] * size[axis] for stride, size in needs) // step) * step)
    return tuple(grid)
