"""Estimates what each range costs a bound: its relaxation's gap, times the bound's gradient there."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.bilinear import ADJOINTS
from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.graph import activations, ops
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Graph, Node, walk


def losses(graph: Graph, known: Mapping[int, Enclosure], points: Tensor, specs: Tensor) -> dict[int, Tensor]:
    """For each input of a nonlinear node, its entries' losses (B, size) in a bound on specs·f.

    The gradients are those at the `points` (B, inputs), and `specs` is (B, outputs).
    """
    with torch.enable_grad():
        start = points.view(-1, *graph.input.shape).clone().requires_grad_()
        values = [value for _, value in walk(graph, VALUE_RULES, start)]
        total = (values[-1].reshape_as(specs) * specs).sum()
        gradients = torch.autograd.grad(total, [values[index] for index in graph.nonlinear])
    found: dict[int, Any] = defaultdict(float)
    for index, gradient in zip(graph.nonlinear, gradients, strict=True):
        node = graph.nodes[index]
        own = _of_node(node, gradient.abs(), *(known[source] for source in node.inputs))
        for source, loss in zip(node.inputs, own, strict=True):
            found[source] = found[source] + loss.reshape(len(points), -1)
    return found


def _of_node(node: Node[Any], sizes: Tensor, *inputs: Enclosure) -> list[Tensor]:
    radii = [((x.high - x.low) / 2).to(sizes) for x in inputs]
    if isinstance(node.op, ops.PRODUCTS):
        sides = zip(ADJOINTS[type(node.op)], radii, reversed(radii), strict=True)
        return [own * adjoint(sizes, other) for adjoint, own, other in sides]
    if isinstance(node.op, ops.Activation):
        least, most = activations.slopes(node.op, inputs[0].low, inputs[0].high)
        return [sizes * radii[0] * (most - least).to(sizes) / 2]
    return [radii[0].square() * per_sample(sizes.reshape(len(sizes), -1).mean(1), radii[0])]
