"""Lipschitz bounds in L1 and L∞ that any model affords (lemma `other-norms`).

One follows from the L2 bounds. The other multiplies the layers' absolute values.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.evaluate import VALUE_RULES, windows_of
from certgsvd.core.graph.graph import Graph, Node, walk_to_output
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.lipschitz.rules import Ranges, steepest
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import inflate, up
from certgsvd.core.rigor.scalar import UpperBound


def in_norm(
    graph: Graph, ranges: Ranges, upper: UpperBound, moves: OutputEllipsoid, norm: float
) -> UpperBound:
    """A bound in that norm, from the `upper` bound in L2 and the ellipsoid of the output's `moves`."""
    if norm == 2:
        return upper
    free, each = (
        torch.ones(graph.input.size, dtype=torch.float64, device=graph.device),
        moves.output_constants(),
    )
    if graph.input.moving is not None:
        free = torch.zeros_like(free).index_fill(0, graph.input.moving, 1)
    root = UpperBound.of(len(each) if norm == 1 else int(free.sum())).sqrt()
    found = [(inflate(each.sum(), len(each)), UpperBound.of(1)) if norm == 1 else (each.max(), root)]
    if all(node.is_linear or isinstance(node.op, ops.Activation | ops.MaxPool) for node in graph.nodes[1:]):
        sums = (_column_sums if norm == 1 else _row_sums)(graph, ranges, free.view(1, *graph.input.shape))
        found.append((sums.max(), UpperBound.of(1)))
    return min([upper * root, *(UpperBound.of(float(x)) * by for x, by in found if math.isfinite(x))])


def _around(radii: Tensor) -> Ball:
    return Ball(torch.zeros_like(radii), radii)


def _steeper(node: Node[ops.Activation], ranges: Ranges, x: Tensor) -> Tensor:
    return inflate(x * steepest(node, ranges.get(node.inputs[0])).to(x), 1)


def _row_sums(graph: Graph, ranges: Ranges, free: Tensor) -> Tensor:
    """How far each output can move, if each `free` input moves by at most 1."""
    rules: dict[type, Callable[..., Tensor]] = {
        **dict.fromkeys(ops.LINEAR, lambda node, *xs: linear.enclose_forward(node, *map(_around, xs)).rad),
        ops.Activation: lambda node, x: _steeper(node, ranges, x),
        ops.MaxPool: VALUE_RULES[ops.MaxPool],
    }
    return walk_to_output(graph, rules, free)


def _column_sums(graph: Graph, ranges: Ranges, free: Tensor) -> Tensor:
    """How far the outputs can move in sum, if one `free` input moves by 1."""
    weights = {graph.output.index: free.new_ones(1, *graph.output.shape)}
    for node in graph.nodes[:0:-1]:
        for source, own in zip(node.inputs, _back(node, ranges, weights.pop(node.index)), strict=True):
            weights[source] = up(weights[source] + own) if source in weights else own
    return weights[0] * free


def _back(node: Node[Any], ranges: Ranges, weights: Tensor) -> list[Tensor]:
    if node.is_linear:
        return [ball.rad for ball in linear.enclose_adjoint(node, _around(weights))]
    if isinstance(node.op, ops.Activation):
        return [_steeper(node, ranges, weights)]
    (shape,) = node.input_shapes
    windows = windows_of(node, torch.arange(math.prod(shape), device=weights.device).view(1, *shape))
    shares = weights[..., None].expand_as(windows).flatten()
    total = weights.new_zeros(math.prod(shape)).index_add(0, windows.flatten(), shares)
    return [inflate(total, len(shares)).view(1, *shape)]
