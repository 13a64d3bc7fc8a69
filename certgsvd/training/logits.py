"""The logits of a classifier that ends in a softmax or a sigmoid. Its radii depend on those alone."""

import torch
from torch import Tensor

from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph
from certgsvd.core.radii.classifier import is_sigmoid, last_computed


def up_to_logits(graph: Graph) -> Graph:
    last = last_computed(graph)
    squashes = isinstance(last.op, ops.Softmax) or is_sigmoid(last)
    return graph.up_to(last.inputs[0]) if squashes else graph


def as_logits(graph: Graph, outputs: Tensor) -> Tensor:
    """The logits behind a batch of the graph's outputs. A softmax leaves a constant in each row open."""
    last, floats = last_computed(graph), torch.finfo(outputs.dtype)
    if isinstance(last.op, ops.Softmax) and not last.op.log:
        return outputs.clamp(min=floats.tiny).log()
    return outputs.logit(floats.eps) if is_sigmoid(last) else outputs
