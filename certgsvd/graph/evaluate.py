"""The graph's value on a batch: plain, batched and differentiable."""

from collections.abc import Callable

import torch
from torch import Tensor

from certgsvd.graph import linear
from certgsvd.graph.activations import activate
from certgsvd.graph.graph import Graph, Node, walk_to_output
from certgsvd.graph.ops import LINEAR, Activation, MaxPool, Normalize, Softmax


def windows_of(node: Node[MaxPool], x: Tensor) -> Tensor:
    """The batch's pooling windows, as (batch, *node.shape, window size)."""
    return x.flatten(3)[..., node.op.windows].reshape(len(x), *node.shape, -1)


def _normalize(node: Node[Normalize], x: Tensor) -> Tensor:
    if node.op.centered:
        x = x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + node.op.eps).sqrt()


def _softmax(node: Node[Softmax], x: Tensor) -> Tensor:
    return (torch.log_softmax if node.op.log else torch.softmax)(x, node.op.axis + 1)


_linear: Callable[..., Tensor] = linear.apply

VALUE_RULES: dict[type, Callable[..., Tensor]] = {
    **dict.fromkeys(LINEAR, _linear),
    Activation: lambda node, x: activate(node.op, x),
    MaxPool: lambda node, x: windows_of(node, x).max(-1).values,
    Normalize: _normalize,
    Softmax: _softmax,
}


def evaluate(graph: Graph, x: Tensor) -> Tensor:
    """The outputs, as (batch, p), for inputs of the graph's dtype and of shape (batch, *input shape)."""
    return walk_to_output(graph, VALUE_RULES, x).reshape(len(x), -1)
