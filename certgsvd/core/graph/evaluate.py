"""The graph's value on a batch: plain, batched and differentiable."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.graph import custom, linear
from certgsvd.core.graph.activations import activate
from certgsvd.core.graph.graph import Graph, Node, walk_to_output
from certgsvd.core.graph.ops import (
    LINEAR,
    Activation,
    Custom,
    Length,
    MatMul,
    MaxPool,
    Multiply,
    Normalize,
    Softmax,
)
from certgsvd.core.rigor.rounding import mean


def windows_of(node: Node[MaxPool], x: Tensor) -> Tensor:
    """The batch's pooling windows, as (batch, *node.shape, window size)."""
    return x.flatten(3)[..., node.op.windows].reshape(len(x), *node.shape, -1)


def _normalize(node: Node[Normalize], x: Tensor) -> Tensor:
    if node.op.centered:
        x = x - mean(x)
    return x / (mean(x.square()) + node.op.eps).sqrt()


def masked(op: Softmax, x: Tensor) -> Tensor:
    return x if op.keep is None else torch.where(op.keep, x, -math.inf)


def _length(node: Node[Length], x: Tensor) -> Tensor:
    # Unlike a root of the sum, the norm has a finite gradient at 0.
    return torch.linalg.vector_norm(F.pad(x, (0, 1), value=math.sqrt(node.op.eps)), dim=-1, keepdim=True)


def _softmax(node: Node[Softmax], x: Tensor) -> Tensor:
    return (torch.log_softmax if node.op.log else torch.softmax)(masked(node.op, x), node.op.axis + 1)


_linear: Callable[..., Tensor] = linear.apply

VALUE_RULES: dict[type, Callable[..., Tensor]] = {
    **dict.fromkeys(LINEAR, _linear),
    Activation: lambda node, x: activate(node.op, x),
    MaxPool: lambda node, x: windows_of(node, x).max(-1).values,
    Normalize: _normalize,
    Softmax: _softmax,
    Length: _length,
    Multiply: lambda node, a, b: a * b,
    MatMul: lambda node, a, b: a @ b,
    Custom: custom.value,
}


def evaluate(graph: Graph, x: Tensor) -> Tensor:
    """f(x) as (batch, outputs), for x (batch, *input shape) of the graph's dtype. Rounding is not bounded."""
    return walk_to_output(graph, VALUE_RULES, x).reshape(len(x), -1)
