"""Which partial derivatives cannot be positive, or negative, with no rounding at all (lemma `secant-signs`).

A rounded bound never reaches exactly 0, where a monotone network is flat. A node's *moves* are
(B, 2, n, *shape), of 0 and 1: whether each entry may rise, and then fall, when one of n free inputs rises.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.graph import activations, linear, ops
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Graph, Node, walk_to_output
from certgsvd.core.trees.subproblems import ranged_nodes


def possible_signs(graph: Graph, free: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Whether each secant may be positive, and then negative, on ranges (B, entries): (B, 2, outputs, n)."""
    places = ranged_nodes(graph)

    def ends(index: int) -> list[Tensor]:
        return [end[:, places[index]].reshape(-1, *graph.nodes[index].shape) for end in (low, high)]

    def activation(node: Node[ops.Activation], x: Tensor) -> Tensor:
        return _scaled(x, *activations.slopes(node.op, *ends(node.inputs[0])))

    def multiply(node: Node[ops.Multiply], a: Tensor, b: Tensor) -> Tensor:
        return _scaled(a, *ends(node.inputs[1])).maximum(_scaled(b, *ends(node.inputs[0])))

    rules: dict[type, Callable[..., Tensor]] = dict.fromkeys(VALUE_RULES, _any_way)
    rules |= dict.fromkeys(ops.LINEAR, _linear)
    rules |= {ops.Activation: activation, ops.Multiply: multiply, ops.MaxPool: _max_pool}
    start = low.new_zeros(len(low), 2, len(free), graph.input.size)
    start[:, 0] = F.one_hot(free, graph.input.size).to(low)
    moves = walk_to_output(graph, rules, start.view(*start.shape[:3], *graph.input.shape))
    return moves.reshape(*start.shape[:3], -1).mT > 0


def _linear(node: Node[Any], *inputs: Tensor) -> Tensor:
    """Counts the terms that may rise and those that may fall, in whole numbers."""
    op = node.op
    if isinstance(op, ops.Affine):
        sign = op.scale.sign() * (op.divisor.sign() if op.eps is None else 1)
        op = replace(op, scale=sign, divisor=torch.ones_like(op.divisor), eps=None)
    elif isinstance(op, ops.Dense | ops.Conv | ops.ConvTranspose):
        op = replace(op, weight=op.weight.sign())
    signed = replace(node, op=op)
    total = linear.forward(linear.absolute(signed), *((x[:, 0] + x[:, 1]).flatten(0, 1) for x in inputs))
    net = linear.forward(signed, *((x[:, 0] - x[:, 1]).flatten(0, 1) for x in inputs))
    moves = torch.stack([total + net, total - net]).unflatten(1, (len(inputs[0]), -1)).transpose(0, 1)
    return (moves > 0.5).to(total)


def _scaled(x: Tensor, least: Tensor, most: Tensor) -> Tensor:
    return (x * ~(most <= 0)[:, None, None]).maximum(x.flip(1) * ~(least >= 0)[:, None, None])


def _max_pool(node: Node[ops.MaxPool], x: Tensor) -> Tensor:
    return VALUE_RULES[ops.MaxPool](node, x.flatten(0, 2)).unflatten(0, x.shape[:3])


def _any_way(node: Node[Any], *inputs: Tensor) -> Tensor:
    return inputs[0].new_ones(*inputs[0].shape[:3], *node.shape)
