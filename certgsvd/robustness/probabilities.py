"""Refuses a model whose one output is a probability. Read as a logit, it would have one class everywhere."""

import math

import torch

from certgsvd.bounds.magnitudes import magnitudes
from certgsvd.errors import InputError
from certgsvd.graph.graph import Graph
from certgsvd.graph.ops import Activation, Softmax

# Balls cannot hold a half-line, so logarithms of probabilities are cut off here. No claim rests on that.
DEEPEST_LOG = 2.0**20
# How far a range may overshoot 0 or 1 by rounding, and fall short of it by a clamp or by smoothing.
OVER, SHORT = 1e-6, 0.1


def require_logits(graph: Graph) -> None:
    if graph.output.size > 1:
        return
    low, high = _output_range(graph)
    probability = -OVER <= low <= SHORT and 1 - SHORT <= high <= 1 + OVER
    logarithm = low <= math.log(SHORT) and math.log(1 - SHORT) <= high <= OVER
    if probability or logarithm:
        raise InputError(
            f"the model's one output is always {'between 0 and 1' if probability else 'at most 0'}, like a "
            "probability or its logarithm, but one output is read by its sign; end the model at its logit, "
            "at a lone sigmoid, or at the scores of both classes"
        )


def _output_range(graph: Graph) -> tuple[float, float]:
    zero = torch.zeros((), dtype=torch.float64, device=graph.device)
    cut = {}
    for node in graph.nodes:
        if isinstance(node.op, Softmax) and node.op.log:
            cut[node.index] = (zero - DEEPEST_LOG, zero)
        elif isinstance(node.op, Activation) and node.op.kind == "softplus":
            cut[node.index] = (zero, zero + DEEPEST_LOG)
    found = magnitudes(graph, cut, {graph.output.index})[graph.output.index]
    return float(found.low), float(found.high)
