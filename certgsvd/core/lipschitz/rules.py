"""The block rule of every op: its own Lipschitz bound, and the lemma that proves it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import activations, ops
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import divided, down, norm_down, up
from certgsvd.core.rigor.scalar import ONE, UpperBound

# For some nodes, by index: a box, of the node's shape, that holds its values on the domain.
Ranges = Mapping[int, Interval]


@dataclass(frozen=True)
class BlockRule:
    """`bound(node, box around its input or None)`. Linear ops and products have modules of their own."""

    lemma: str
    bound: Callable[[Node[Any], Interval | None], UpperBound] | None = None


def slopes_on(node: Node[ops.Activation], box: Interval | None) -> Interval:
    """Bounds on the activation's secant slopes, in a shape that broadcasts to the node's."""
    if box is None:
        device = node.op.parameters[0].device if node.op.parameters else None
        far = torch.full((1,) * len(node.shape), math.inf, dtype=torch.float64, device=device)
        box = (-far, far)
    least, most = torch.broadcast_tensors(*activations.slopes(node.op, *box))
    return least, most


def steepest(node: Node[ops.Activation], box: Interval | None) -> Tensor:
    least, most = slopes_on(node, box)
    return torch.maximum(least.abs(), most.abs())


def feeds_max_pool(graph: Graph, node: Node[Any]) -> bool:
    """Whether the node is an activation that only a max-pool reads, so that only its steepness matters."""
    readers = [graph.nodes[index] for index in graph.consumers[node.index]]
    return isinstance(node.op, ops.Activation) and [type(reader.op) for reader in readers] == [ops.MaxPool]


def windows_per_entry(node: Node[ops.MaxPool]) -> int:
    """The most windows that any one input lies in."""
    ordered = node.op.windows.sort(1).values
    fresh = torch.cat([ordered[:, 0], ordered[:, 1:][ordered[:, 1:] != ordered[:, :-1]]])
    return int(torch.bincount(fresh).max())


def normalize_gains(node: Node[ops.Normalize], box: Interval | None) -> Tensor:
    """1/√(s + eps) for each row, or one number for all, where s bounds the row's variance from below."""
    spread = torch.zeros((), dtype=torch.float64)
    if box is not None:
        rows = Ball.between(*box)
        if node.op.centered:
            rows = rows - rows.row_mean()
        length = norm_down(rows.least_magnitude)[..., None].nan_to_num(0, 0, 0)
        spread = down(divided(down(length.square()), node.shape[-1])).clamp(min=0)
    return up(1 / down(down(spread + node.op.eps).clamp(min=0).sqrt()).clamp(min=0))


def _softmax(node: Node[ops.Softmax], box: Interval | None) -> UpperBound:
    return UpperBound.of(node.shape[node.op.axis]).sqrt() if node.op.log else UpperBound.of(Decimal("0.5"))


BLOCK_RULES: dict[type, BlockRule] = {
    ops.Dense: BlockRule("linear-map"),
    ops.Affine: BlockRule("linear-map"),
    ops.Conv: BlockRule("convolution-norm"),
    ops.ConvTranspose: BlockRule("convolution-norm"),
    ops.Gather: BlockRule("rearrangement"),
    ops.Reshape: BlockRule("rearrangement"),
    ops.Add: BlockRule("composition"),
    ops.Concat: BlockRule("composition"),
    ops.Activation: BlockRule(
        "elementwise", lambda node, box: UpperBound.of(float(steepest(node, box).max()))
    ),
    ops.MaxPool: BlockRule("max-pool", lambda node, box: UpperBound.of(windows_per_entry(node)).sqrt()),
    ops.Normalize: BlockRule(
        "normalization", lambda node, box: UpperBound.of(float(normalize_gains(node, box).max()))
    ),
    ops.Softmax: BlockRule("softmax", _softmax),
    ops.Length: BlockRule("length", lambda node, box: ONE),
    ops.Multiply: BlockRule("product"),
    ops.MatMul: BlockRule("product"),
    ops.Custom: BlockRule("user-rule", lambda node, box: UpperBound.of(node.op.lipschitz)),
}
