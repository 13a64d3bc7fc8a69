"""What follows from a user's rule for a layer f of their own (lemma `user-rule`).

The rule states ‖f(x) − f(x′)‖₂ ≤ L·‖x − x′‖₂, and a float32 error of at most float32_error·`error_scale`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Custom
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import inflate, norm_up

# The error allowed in float64, as a share of that allowed in float32. Their units differ by 2⁻²⁹.
FLOAT64_SHARE = 2.0**-24


def value(node: Node[Custom], x: Tensor) -> Tensor:
    """The layer on a batch, always worked out in float64 on the CPU; NaN for a sample that is not finite."""
    finite = x.reshape(len(x), -1).isfinite().all(1)
    clean = torch.where(per_sample(finite, x), x, 0).to("cpu", torch.float64)
    y = (node.op.differenced if clean.requires_grad and node.op.differenced else run)(node, clean).to(x)
    return torch.where(per_sample(finite, y), y, math.nan)


def run(node: Node[Custom], x: Tensor) -> Tensor:
    """The module's own result for a batch. It gets a copy, which it may overwrite."""
    forward, x = node.op.module.forward, x.clone(memory_format=torch.contiguous_format)
    try:
        y = forward(x[:, 0]) if node.op.batched else torch.stack([forward(sample.clone()) for sample in x])
        return y.reshape(len(x), *node.shape)
    except Exception as error:
        raise UnsupportedModel(
            node.name,
            f"it fails on an input of {x.dtype} ({type(error).__name__}: {str(error)[:200]}); "
            "a layer with a rule must take any input of its shape, in float64 too",
        ) from error


def error_scale(node: Node[Custom], x: Tensor, y: Tensor) -> Tensor:
    """For each sample, 1 + L·max|x| + max|y|: what the layer's rounding errors are relative to."""
    inner, outer = (part.reshape(len(x), -1).abs().amax(1) for part in (x, y))
    return inflate(1 + node.op.lipschitz * inner + outer, 3)


def enclose(node: Node[Custom], x: Ball) -> Ball:
    """A ball (batch, *node.shape) that holds f(x′) for every x′ in x: f(mid) ± (L·‖rad‖₂ + rounding)."""
    mid = value(node, x.mid)
    # Twice the share, since the rule speaks of the exact result and `mid` is the computed one.
    error = 2 * FLOAT64_SHARE * node.op.float32_error * error_scale(node, x.mid, mid)
    reach = inflate(node.op.lipschitz * norm_up(x.rad.reshape(len(mid), -1)) + error, 3)
    # The norm is in float64 even where a search runs in float32.
    return Ball(mid, per_sample(reach.to(mid), mid).expand_as(mid).contiguous())


def execution_error(graph: Graph, node: Node[Custom], ranges: Mapping[int, Interval]) -> Tensor:
    """For each sample, a bound on any entry's float32 error while the input stays in its range."""
    x = Ball.between(*ranges[node.inputs[0]])
    y = enclose(node, x)
    scale = error_scale(node, x.magnitude, y.magnitude)
    # Past this, the square of an entry overflows float32.
    return per_sample(torch.where(scale <= 2.0**60, node.op.float32_error * scale, math.inf), y.mid)
