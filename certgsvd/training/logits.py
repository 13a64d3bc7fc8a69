"""The logits of a classifier that ends in a softmax or a sigmoid. Its radii depend on those alone."""

from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.frontends.pending import is_activation


def up_to_logits(graph: Graph) -> Graph:
    last = _last_layer(graph)
    squashes = isinstance(last.op, ops.Softmax) or is_activation(last, "sigmoid")
    return graph.up_to(last.inputs[0]) if squashes else graph


def as_logits(graph: Graph, outputs: Tensor) -> Tensor:
    """The logits behind a batch of the graph's outputs. A softmax leaves a constant in each row open."""
    last, floats = _last_layer(graph), torch.finfo(outputs.dtype)
    if isinstance(last.op, ops.Softmax) and not last.op.log:
        return outputs.clamp(min=floats.tiny).log()
    return outputs.logit(floats.eps) if is_activation(last, "sigmoid") else outputs


def _last_layer(graph: Graph) -> Node[Any]:
    node = graph.output
    while isinstance(node.op, ops.Reshape):
        node = graph.nodes[node.inputs[0]]
    return node
