"""The linear ops, each an affine map x ↦ Ax + b on batches, and bounds on their rounding.

`forward` is x ↦ Ax, `adjoint` is y ↦ Aᵀy and `offset` is b. A node's several inputs together make up x.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.graph import convolutions
from certgsvd.core.graph.graph import Node, rule_for
from certgsvd.core.graph.ops import Add, Affine, Concat, Conv, ConvTranspose, Dense, Gather, Reshape, Shape
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import gamma, inflate

# Adding eps, dividing, and two for torch's square root, which is not always the nearest float.
GAIN_ROUNDINGS = 4
# Work that copies a weight takes so many of its entries at a time.
WEIGHTS_AT_ONCE = 2**22

# Every pass asks for these counts, and counting makes a GPU wait.
_COPIES: WeakKeyDictionary[Gather, int] = WeakKeyDictionary()


def forward(node: Node[Any], *inputs: Tensor) -> Tensor:
    """Ax as (batch, *node.shape), for inputs of shape (batch, *input shape)."""
    return rule_for(node, OPERATORS).forward(node, *inputs)


def adjoint(node: Node[Any], output: Tensor) -> tuple[Tensor, ...]:
    """Aᵀy for y (batch, *node.shape): one tensor for each of the node's inputs."""
    return rule_for(node, OPERATORS).adjoint(node, output)


def roundings(node: Node[Any]) -> int:
    """How often any one term of `forward` plus `offset`, or of `adjoint`, is rounded at most."""
    return rule_for(node, OPERATORS).roundings(node)


def offset(node: Node[Any]) -> Tensor | None:
    """b, in a shape that broadcasts to the node's; None where it has none."""
    op = node.op
    if isinstance(op, Affine):
        return op.shift - op.center * gain(op)
    if isinstance(op, Dense | Conv | ConvTranspose) and op.bias is not None:
        axis = op.axis if isinstance(op, Dense) else 1
        return op.bias.reshape([-1 if i == axis else 1 for i in range(len(node.shape))])
    return None


def apply(node: Node[Any], *inputs: Tensor) -> Tensor:
    """The node's value, Ax + b."""
    value, constant = forward(node, *inputs), offset(node)
    return value if constant is None else value + constant


def absolute(node: Node[Any]) -> Node[Any]:
    """The node with every term of its linear part and of its offset replaced by its absolute value."""
    op = node.op
    if isinstance(op, Affine):
        divisor = op.divisor.abs() if op.eps is None else op.divisor
        op = Affine(-op.center.abs(), op.scale.abs(), divisor, op.shift.abs(), op.eps)
    elif isinstance(op, Dense | Conv | ConvTranspose):
        op = dataclasses.replace(op, weight=op.weight.abs(), bias=None if op.bias is None else op.bias.abs())
    return dataclasses.replace(node, op=op)


def by_outputs(node: Node[Any]) -> list[Node[Any]]:
    """A large dense node as several, whose outputs join to its own. Any other node comes alone."""
    op, parts = node.op, []
    if not isinstance(op, Dense) or (step := max(WEIGHTS_AT_ONCE // op.weight.shape[1], 1)) >= len(op.weight):
        return [node]
    for first in range(0, len(op.weight), step):
        rows = slice(first, first + step)
        part = Dense(op.weight[rows], None if op.bias is None else op.bias[rows], op.axis)
        shape = (*node.shape[: op.axis], len(part.weight), *node.shape[op.axis + 1 :])
        parts.append(dataclasses.replace(node, op=part, shape=shape))
    return parts


def gain(op: Affine) -> Tensor:
    """The factor on x, within GAIN_ROUNDINGS roundings. The builder has checked that it is normal."""
    return op.scale / (op.divisor if op.eps is None else (op.divisor + op.eps).sqrt())


def enclose_forward(node: Node[Any], *inputs: Ball, with_offset: bool = False) -> Ball:
    """A ball that holds the exact Ax, or Ax + b `with_offset`, for every x in the input balls."""
    if len(parts := by_outputs(node)) > 1:
        balls = [enclose_forward(part, *inputs, with_offset=with_offset) for part in parts]
        return Ball(
            *(torch.cat(own, node.op.axis + 1) for own in zip(*((b.mid, b.rad) for b in balls), strict=True))
        )
    count, unsigned = roundings(node), absolute(node)
    spread = forward(unsigned, *(_with_rounding(ball, count) for ball in inputs))
    if with_offset and (constant := offset(unsigned)) is not None:
        spread = spread + gamma(2 * count) * constant
    value = (apply if with_offset else forward)(node, *(ball.mid for ball in inputs))
    return Ball(value, inflate(spread, count + 2) if count else spread)


def enclose_adjoint(node: Node[Any], output: Ball) -> tuple[Ball, ...]:
    """Balls that hold the exact Aᵀy for every y in the output ball."""
    count = roundings(node)
    spreads = adjoint(absolute(node), _with_rounding(output, count))
    return tuple(
        Ball(value, inflate(spread, count) if count else spread)
        for value, spread in zip(adjoint(node, output.mid), spreads, strict=True)
    )


def _with_rounding(ball: Ball, count: int) -> Tensor:
    return inflate(ball.rad + gamma(count) * ball.mid.abs(), 2) if count else ball.rad


def copies(node: Node[Gather]) -> int:
    """The most outputs that any one input is copied to."""
    if node.op not in _COPIES:
        index = node.op.index
        _COPIES[node.op] = int(torch.bincount(index[index >= 0], minlength=1).max())
    return _COPIES[node.op]


def _along(x: Tensor, matrix: Tensor, axis: int) -> Tensor:
    return (x.movedim(axis + 1, -1) @ matrix).movedim(-1, axis + 1)


def _reach(op: Conv | ConvTranspose, positions: Shape) -> list[int]:
    """The length of padded input that so many output positions read, per spatial axis."""
    return [
        (count - 1) * stride + (taps - 1) * dilation + 1
        for count, stride, taps, dilation in zip(
            positions, op.stride, op.weight.shape[2:], op.dilation, strict=True
        )
    ]


def _periods(length: int, before: int, size: int) -> list[tuple[int, int]]:
    """The runs (first, count) that make up the positions (i − before) mod size, for i below `length`."""
    ends = [0, *range(before % size or size, length, size), length]
    return [((start - before) % size, stop - start) for start, stop in itertools.pairwise(ends)]


def _correlate(op: Conv | ConvTranspose, x: Tensor, shape: Shape) -> Tensor:
    space, images = x.shape[3:], x.flatten(0, 1)
    reach = _reach(op, shape[2:])
    after = [length - size - before for length, size, before in zip(reach, space, op.padding, strict=True)]
    padding = (0,) * len(space)
    if isinstance(op, Conv) and op.circular:
        for axis, size in enumerate(space):
            runs = _periods(reach[axis], op.padding[axis], size)
            images = torch.cat([images.narrow(2 + axis, *run) for run in runs], 2 + axis)
    elif all(a <= b < a + s and b >= 0 for b, a, s in zip(op.padding, after, op.stride, strict=True)):
        padding = op.padding
    else:
        images = _shifted(images, op.padding, reach)
    return convolutions.correlate(op, images, padding).view(len(x), *shape)


def _spread(op: Conv | ConvTranspose, y: Tensor, shape: Shape) -> Tensor:
    space, images = shape[2:], convolutions.spread(op, y.flatten(0, 1))
    if isinstance(op, Conv) and op.circular:
        for axis, size in enumerate(space, 2):
            runs = _periods(images.shape[axis], op.padding[axis - 2], size)
            parts = images.split([count for _, count in runs], axis)
            images = images.new_zeros(*images.shape[:axis], size, *images.shape[axis + 1 :])
            for run, part in zip(runs, parts, strict=True):
                images.narrow(axis, *run).add_(part)
    else:
        images = _shifted(images, tuple(-before for before in op.padding), list(space))
    return images.reshape(len(y), *shape)


def _shifted(images: Tensor, by: Shape, sizes: list[int]) -> Tensor:
    """The images moved along each spatial axis, then cut or filled with zeros to the sizes."""
    ends = [size - old - move for size, old, move in zip(sizes, images.shape[2:], by, strict=True)]
    margins = [margin for pair in reversed(list(zip(by, ends, strict=True))) for margin in pair]
    if any(margin > 0 for margin in margins):
        images = F.pad(images, [max(margin, 0) for margin in margins])
    for axis, (move, size) in enumerate(zip(by, sizes, strict=True), 2):
        images = images.narrow(axis, max(-move, 0), size)
    return images


def _conv_roundings(node: Node[Conv | ConvTranspose]) -> int:
    weight = node.op.weight
    return max(len(weight) // node.op.groups, weight.shape[1]) * math.prod(weight.shape[2:]) + 1


def _gather(node: Node[Gather], x: Tensor) -> Tensor:
    # The appended zero is what the index −1 reads.
    return F.pad(x.reshape(len(x), -1), (0, 1))[:, node.op.index]


def _scatter(node: Node[Gather], y: Tensor) -> tuple[Tensor]:
    (shape,) = node.input_shapes
    total = y.new_zeros(len(y), math.prod(shape) + 1)
    total = total.index_add(1, node.op.index.reshape(-1) + 1, y.reshape(len(y), -1))
    return (total[:, 1:].reshape(len(y), *shape),)


def _split(node: Node[Concat], y: Tensor) -> tuple[Tensor, ...]:
    return tuple(y.split([shape[node.op.axis] for shape in node.input_shapes], node.op.axis + 1))


@dataclass(frozen=True)
class Operator:
    forward: Callable[..., Tensor]
    adjoint: Callable[[Node[Any], Tensor], tuple[Tensor, ...]]
    roundings: Callable[[Node[Any]], int]


OPERATORS: dict[type, Operator] = {
    Dense: Operator(
        lambda node, x: _along(x, node.op.weight.T, node.op.axis),
        lambda node, y: (_along(y, node.op.weight, node.op.axis),),
        lambda node: max(node.op.weight.shape) + 1,
    ),
    Conv: Operator(
        lambda node, x: _correlate(node.op, x, node.shape),
        lambda node, y: (_spread(node.op, y, node.input_shapes[0]),),
        _conv_roundings,
    ),
    ConvTranspose: Operator(
        lambda node, x: _spread(node.op, x, node.shape),
        lambda node, y: (_correlate(node.op, y, node.input_shapes[0]),),
        _conv_roundings,
    ),
    Affine: Operator(
        lambda node, x: x * gain(node.op),
        lambda node, y: (y * gain(node.op),),
        lambda node: GAIN_ROUNDINGS + 3,
    ),
    Gather: Operator(_gather, _scatter, lambda node: max(copies(node) - 1, 0)),
    Reshape: Operator(
        lambda node, x: x.reshape(len(x), *node.shape),
        lambda node, y: (y.reshape(len(y), *node.input_shapes[0]),),
        lambda node: 0,
    ),
    Add: Operator(lambda node, a, b: a + b, lambda node, y: (y, y), lambda node: 1),
    Concat: Operator(lambda node, *xs: torch.cat(xs, node.op.axis + 1), _split, lambda node: 0),
}
