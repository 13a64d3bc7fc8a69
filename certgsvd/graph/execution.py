"""How far float32 execution of a node can be from the exact op (lemma `float32-execution`).

An execution is the exact graph with an unknown error added to each node's result. Sums may run in
any order, with or without fused multiply-adds and flushing to zero. The runtime may round the input
and the constants to float32, fold Affine nodes into a Dense or a convolution on either side, and
start a sum from a bias or a skip connection. Winograd and FFT convolutions, TF32 and half precision
are not covered.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.graph import custom, linear, ops
from certgsvd.graph.activations import Interval
from certgsvd.graph.evaluate import VALUE_RULES, masked
from certgsvd.graph.fusion import FOLDABLE, fused_roundings
from certgsvd.graph.graph import Graph, Node, rule_for
from certgsvd.rigor.ball import Ball
from certgsvd.rigor.rounding import FLOAT32_UNIT, gamma

Ranges = Mapping[int, Interval]

# Below LIMIT no product of two numbers overflows, and all the underflows of a node stay below FLOOR.
LIMIT = 2.0**60
FLOOR = 2.0**-60

# What a runtime's exp, tanh, sigmoid and erf may be off by: 256 units, where they reach about 4.
CURVE_ERROR = 2.0**-16

# Another order of a long product rounds other sums, which the errors of its nodes need not cover.
FROM_THE_LEFT = "float32 execution is taken to multiply its operands from the left."

BURIED_DEPTH = 64.0
WEIGHTED = (ops.Dense, ops.Conv, ops.ConvTranspose)


def execution_error(graph: Graph, node: Node[Any], ranges: Ranges) -> Tensor:
    """A bound (batch, *node.shape) on the node's own error; infinite where float32 could overflow.

    `ranges` maps node indices to (low, high), each (batch, *shape), that hold the executed values.
    It needs the node's inputs and, because of folding, the linear nodes before them with their
    inputs. For the Input node it holds the exact input under index 0.
    """
    error = rule_for(node, EXECUTION_RULES)(graph, node, ranges)
    # The factor covers this module's own float64 rounding.
    error = (error * (1 + 2.0**-20) + FLOOR).nan_to_num(math.inf, math.inf)
    return error.expand(len(error), *node.shape)


def _gamma(roundings: int) -> float:
    return gamma(roundings, FLOAT32_UNIT)


def _magnitude(ranges: Ranges, index: int) -> Tensor:
    low, high = ranges[index]
    return torch.maximum(-low, high)


def _within_limit(error: Tensor, *sizes: Tensor, factor: float = 1.0) -> Tensor:
    """The error, or infinity for each sample whose sizes, summed and scaled, may pass LIMIT."""
    total = sum((size.reshape(len(error), -1).sum(1) for size in sizes), error.new_ones(len(error)))
    penalty = torch.where(total * factor <= LIMIT, 0.0, math.inf).to(error)
    return error + penalty.view(-1, *[1] * (error.ndim - 1))


def _unsigned_input(graph: Graph, node: Node[Any], ranges: Ranges) -> Tensor:
    """The input's size without cancellation in the nodes that may be folded into this one."""
    run = [node]
    while _folds_into(source := graph.nodes[run[-1].inputs[0]], run[-1]):
        run.append(source)
    size = _magnitude(ranges, source.index)
    for folded in reversed(run[1:]):
        size = _magnitude(ranges, folded.index).maximum(linear.apply(linear.absolute(folded), size))
    return size


def _folds_into(source: Node[Any], node: Node[Any]) -> bool:
    one_window = all(isinstance(part.op, ops.Dense) and part.op.executed_terms for part in (node, source))
    return isinstance(source.op, FOLDABLE) or one_window


def _weighted(graph: Graph, node: Node[Any], ranges: Ranges) -> Tensor:
    op, size, unsigned = node.op, _unsigned_input(graph, node, ranges), linear.absolute(node)
    total, relative = linear.apply(unsigned, size), _gamma(fused_roundings(graph, node))
    error = relative * total
    if isinstance(op, ops.Dense) and op.executed_error is not None:
        doubt = replace(node, op=replace(op, weight=op.executed_error.to(size)))
        error = error + (1 + relative) * linear.forward(doubt, size)
    return _within_limit(error, size, total, unsigned.op.weight.sum().expand(len(size)))


def _growth(op: ops.Affine) -> float:
    """A bound on the constants that a runtime derives from the op's scale and divisor."""
    square = op.divisor.abs() if op.eps is None else op.divisor + op.eps
    if op.eps is not None and (op.divisor.abs() + abs(op.eps) > 2 * square).any():
        return math.inf  # the sum under the root cancels
    if ((square < 1 / LIMIT) | (square > LIMIT)).any():
        return math.inf
    divisor = square if op.eps is None else square.sqrt()
    return float((op.scale.abs().clamp(min=1) / divisor.clamp(max=1)).max())


def _affine(graph: Graph, node: Node[ops.Affine], ranges: Ranges) -> Tensor:
    size = _unsigned_input(graph, node, ranges)
    total = linear.apply(linear.absolute(node), size)
    run = [node]
    while isinstance((source := graph.nodes[run[-1].inputs[0]]).op, FOLDABLE):
        run.append(source)
    growth = math.prod(_growth(other.op) for other in run if isinstance(other.op, ops.Affine))
    error = _gamma(fused_roundings(graph, node)) * total
    return _within_limit(error, size + node.op.center.abs(), total, factor=growth)


def _add(graph: Graph, node: Node[ops.Add], ranges: Ranges) -> Tensor:
    total = _magnitude(ranges, node.inputs[0]) + _magnitude(ranges, node.inputs[1])
    return _within_limit(_gamma(fused_roundings(graph, node)) * total, total)


def _input(graph: Graph, node: Node[ops.Input], ranges: Ranges) -> Tensor:
    size = _magnitude(ranges, 0)
    return _within_limit(FLOAT32_UNIT * size, size)


def _moved(graph: Graph, node: Node[Any], ranges: Ranges) -> Tensor:
    sizes = [_magnitude(ranges, source) for source in node.inputs]
    return _within_limit(sizes[0].new_zeros(len(sizes[0]), *[1] * len(node.shape)), *sizes)


def _gated_error(size: Tensor) -> Tensor:
    return CURVE_ERROR * (1 + size)


def _clamp_error(size: Tensor, floor: Tensor, ceiling: Tensor) -> Tensor:
    result = torch.maximum((-size).clamp(floor, ceiling).abs(), size.clamp(floor, ceiling).abs())
    return _within_limit(_gamma(2) * result, result)


def _leaky_error(size: Tensor, slope: Tensor) -> Tensor:
    scaled = (size + 1) * slope.abs()
    return _within_limit(_gamma(4) * size * slope.abs(), scaled)


CURVE_ERRORS: dict[str, Callable[..., Tensor]] = {
    "relu": torch.zeros_like,
    "leaky_relu": _leaky_error,
    "clamp": _clamp_error,
    "elu": lambda size, alpha: _within_limit(_gated_error(size + alpha.abs()), size + alpha.abs()),
    **dict.fromkeys(("tanh", "sigmoid"), lambda size: torch.full_like(size, CURVE_ERROR)),
    **dict.fromkeys(("hardswish", "softplus", "gelu", "gelu_tanh", "silu", "mish"), _gated_error),
}


def _activation(graph: Graph, node: Node[ops.Activation], ranges: Ranges) -> Tensor:
    size = _magnitude(ranges, node.inputs[0])
    return _within_limit(CURVE_ERRORS[node.op.kind](size, *node.op.parameters), size)


def _normalize(graph: Graph, node: Node[ops.Normalize], ranges: Ranges) -> Tensor:
    size, x = _magnitude(ranges, node.inputs[0]), Ball.between(*ranges[node.inputs[0]])
    length, eps = node.shape[-1], node.op.eps
    if node.op.centered:
        x = x - x.row_mean()
    variance = x.least_magnitude.square().mean(-1, keepdim=True) + eps
    relative = _gamma(6 * length + 32)
    # The variance may be computed as mean(x²) − mean(x)², so its error goes with mean(x²).
    doubt = (relative * (size.square().mean(-1, keepdim=True) + eps) + FLOOR) / variance
    moved = relative * (size + size.mean(-1, keepdim=True)) + FLOOR
    result = (x.magnitude / variance.sqrt()).clamp(max=math.sqrt(length))
    error = 2 * moved / variance.sqrt() + result * (doubt + 2 * CURVE_ERROR)
    return _within_limit(torch.where(doubt <= 0.5, error, math.inf), size, variance)


def _softmax(graph: Graph, node: Node[ops.Softmax], ranges: Ranges) -> Tensor:
    size = _magnitude(ranges, node.inputs[0])
    (low, high), axis = (masked(node.op, end) for end in ranges[node.inputs[0]]), node.op.axis + 1
    # An entry far below its row's largest, as under a mask, gets a share of nearly 0 however it is rounded.
    buried = high + _gamma(32) * size < low.amax(axis, keepdim=True) - BURIED_DEPTH
    largest = (size if node.op.log else size.masked_fill(buried, 0)).amax(axis, keepdim=True)
    shift = _gamma(8) * largest + CURVE_ERROR + _gamma(node.shape[node.op.axis] + 32)
    share = 1.0 if node.op.log else (high - low.logsumexp(axis, keepdim=True)).exp().clamp(max=1)
    return _within_limit(torch.where(shift <= 0.125, 4 * shift * share, math.inf), size)


def _length(graph: Graph, node: Node[ops.Length], ranges: Ranges) -> Tensor:
    squares = _magnitude(ranges, node.inputs[0]).square().sum(-1, keepdim=True) + node.op.eps
    # The root magnifies an underflow of the squares.
    error = (_gamma(node.input_shapes[0][-1] + 16) + CURVE_ERROR) * squares.sqrt() + math.sqrt(FLOOR)
    return _within_limit(error, squares)


def _product(graph: Graph, node: Node[ops.Multiply | ops.MatMul], ranges: Ranges) -> Tensor:
    a, b = (_magnitude(ranges, source) for source in node.inputs)
    total = rule_for(node, VALUE_RULES)(node, a, b)
    # Fused attention moves the scale into a factor, and rescales its partial sums as it goes.
    roundings = 4 * node.input_shapes[0][-1] + 32 if isinstance(node.op, ops.MatMul) else 4
    return _within_limit(_gamma(roundings) * total, a, b, total)


EXECUTION_RULES: dict[type, Callable[..., Tensor]] = {
    ops.Input: _input,
    **dict.fromkeys(WEIGHTED, _weighted),
    ops.Affine: _affine,
    ops.Add: _add,
    **dict.fromkeys((ops.Gather, ops.Reshape, ops.Concat, ops.MaxPool), _moved),
    ops.Activation: _activation,
    ops.Normalize: _normalize,
    ops.Softmax: _softmax,
    ops.Length: _length,
    ops.Custom: custom.execution_error,
    **dict.fromkeys(ops.PRODUCTS, _product),
}
