"""A convolution as taps at offsets, which is what the frequency domain needs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.graph import Node
from certgsvd.core.graph.ops import Conv, ConvTranspose, Shape
from certgsvd.core.rigor.symbols import flat_position


def taps_of(weight: Tensor, groups: int) -> Tensor:
    """A weight in torch's layout as (taps, groups, out, in)."""
    return weight.flatten(2).unflatten(0, (groups, -1)).movedim(-1, 0)


def offsets_of(op: Conv | ConvTranspose) -> Tensor:
    """For each tap (taps × axes): output j reads the input at stride·j + offset."""
    axes = [
        torch.arange(taps) * gap - before
        for taps, gap, before in zip(op.weight.shape[2:], op.dilation, op.padding, strict=True)
    ]
    return torch.cartesian_prod(*axes).view(-1, len(axes))


def without_stride(taps: Tensor, offsets: Tensor, stride: Shape) -> tuple[Tensor, Tensor]:
    """The taps and offsets of the same map, with each phase of the stride as further input channels."""
    steps = offsets.new_tensor(stride)
    kept, slots = (offsets // steps).unique(dim=0, return_inverse=True)
    used, phase = flat_position(offsets, stride).unique(return_inverse=True)
    spread = taps.new_zeros(len(kept), len(used), *taps.shape[1:])
    spread[slots, phase] = taps
    return spread.movedim(1, -1).flatten(-2), kept


def as_convolution(node: Node[Any]) -> Node[Any]:
    """A transposed convolution of stride 1 as the convolution that it is. Any other node is unchanged."""
    op = node.op
    if not isinstance(op, ConvTranspose) or max(op.stride) > 1:
        return node
    swapped = op.weight.unflatten(0, (op.groups, -1)).transpose(1, 2).flatten(0, 1)
    weight, padding = swapped.flip(*range(2, swapped.ndim)), tuple(offsets_of(op)[-1].tolist())
    return replace(node, op=Conv(weight, op.bias, op.stride, op.dilation, padding, op.groups))


def least_grid(node: Node[Any]) -> Shape:
    """The smallest output grid on which a circular convolution holds this one as a submatrix."""
    op = node.op
    inputs, outputs = node.input_shapes[0][2:], node.shape[2:]
    if isinstance(op, ConvTranspose):
        inputs, outputs = outputs, inputs
    elif op.circular:
        return outputs
    offsets = offsets_of(op) // torch.tensor(op.stride)
    lows, highs = offsets.amin(0).tolist(), offsets.amax(0).tolist()
    return tuple(
        max(count, count + high, -(-size // step) - min(low, 0))
        for size, count, step, low, high in zip(inputs, outputs, op.stride, lows, highs, strict=True)
    )
