"""Overflow and subnormals in float16, whose range is narrow (lemma `float16-range`)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.activations import SMOOTH, Interval, image
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.fusion import WEIGHTED, folded_run, fused_roundings, growth
from certgsvd.core.graph.graph import Graph, Node, rule_for
from certgsvd.core.graph.poles import is_local
from certgsvd.core.graph.precision import Precision

# Two such numbers, each doubled by rounding, add up to less than float16's largest.
LARGEST = 16000.0
# A norm whose error is finite divides by at least the reciprocal of this.
NORM_GAIN = 2.0**9


def range_error(
    graph: Graph, node: Node[Any], ranges: Mapping[int, Interval], precision: Precision
) -> Tensor:
    """For each sample, what subnormals add to each entry of the node; infinite where it could overflow."""
    run = _fused_run(graph, node)
    sizes = [torch.maximum(-ranges[index][0], ranges[index][1]) for index in run[0].inputs or (0,)]
    inputs = peak = _largest(*sizes)
    gain, weight, division = 1.0, 1.0, 1.0
    for part in run:
        op = part.op
        constants: list[Tensor | None] = []
        if isinstance(op, ops.Affine):
            gain, constants = gain * growth(op), [op.center, op.shift]
        elif isinstance(op, WEIGHTED):
            weight, constants = weight * max(float(op.weight.abs().max()), 1.0), [op.bias]
        elif isinstance(op, ops.Normalize):
            inputs, division = 2 * inputs, NORM_GAIN
        for constant in constants:
            inputs = inputs if constant is None else inputs.maximum(constant.abs().max())
        inner, sizes = _unsigned(part, sizes)
        peak = peak.maximum(_largest(inner, *sizes))
    if is_local(node):
        least, most = image(node.op, *ranges[node.inputs[0]])
        peak = peak.maximum(_largest(-least, most))
    terms, roundings = fused_roundings(graph, node, precision)
    factors = gain * weight * inputs
    error = 2 * precision.subnormal * (terms + 2 * len(run)) * roundings * factors.clamp(min=division)
    return torch.where(factors.maximum(gain * peak) <= LARGEST, error, math.inf)


def _fused_run(graph: Graph, node: Node[Any]) -> list[Node[Any]]:
    """The nodes, up to this one, whose factors a runtime may multiply in another order."""
    if not isinstance(node.op, (ops.Affine, *WEIGHTED)):
        return [node]
    run = folded_run(graph, node)
    head = graph.nodes[run[0].inputs[0]]
    if isinstance(node.op, ops.Affine) and isinstance(head.op, WEIGHTED):
        return [*folded_run(graph, head), *run]
    return [head, *run] if isinstance(head.op, ops.MatMul | ops.Normalize) else run


def _unsigned(node: Node[Any], sizes: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Bounds on what a node works out on the way, and on its result without cancellation."""
    op, size = node.op, sizes[0]
    if node.is_linear:
        return size + op.center.abs() if isinstance(op, ops.Affine) else size, [
            linear.apply(linear.absolute(node), *sizes)
        ]
    if isinstance(op, ops.PRODUCTS):
        return size, [rule_for(node, VALUE_RULES)(node, *sizes)]
    if isinstance(op, ops.Normalize | ops.Length):
        length = node.input_shapes[0][-1]
        squares = size.square().sum(-1) + length * (op.eps + 1)
        return squares, [size.new_full((len(size), *node.shape), math.sqrt(length))]
    if isinstance(op, ops.Softmax):
        return size + node.shape[op.axis], sizes
    if isinstance(op, ops.Activation):
        # A limit of a clamp may be infinite, and a spelled-out hardswish multiplies by 6.
        scale = max([1.0, *(float(p.abs().nan_to_num(posinf=0).max()) for p in op.parameters)])
        spelled = 6 if op.kind in SMOOTH or op.kind == "hardswish" else 1
        return (size.clamp(min=scale) if op.kind == "clamp" else (size + 1) * scale * spelled), sizes
    return size, sizes


def _largest(*sizes: Tensor) -> Tensor:
    """Each sample's largest entry, and at least 1."""
    return torch.stack([size.reshape(len(size), -1).amax(1) for size in sizes]).amax(0).clamp(min=1)
