"""How far a runtime's result for a node can be from the exact op (lemma `float32-execution`).

An execution is the exact graph with an unknown error added to each node's result. Sums may run in
any order, with or without fused multiply-adds and flushing to zero. The runtime may round the input
and the constants to its type, fold Affine nodes into a Dense or a convolution on either side, and
start a sum from a bias or a skip connection. Winograd and FFT convolutions are not covered.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import custom, float16, linear, ops
from certgsvd.core.graph.activations import LOCAL, WAVES, Interval, image
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.evaluate import VALUE_RULES, masked
from certgsvd.core.graph.fusion import LIMIT, WEIGHTED, folded_run, fused_roundings, growth
from certgsvd.core.graph.graph import Graph, Node, rule_for
from certgsvd.core.graph.precision import PRECISIONS, Precision
from certgsvd.core.options import Arithmetic
from certgsvd.core.rigor.ball import Ball

Ranges = Mapping[int, Interval]

# Within LIMIT, all the underflows of a node stay below this, in any type with the range of float32.
FLOOR = 2.0**-60

# Another order of a long product rounds other sums, which the errors of its nodes need not cover.
FROM_THE_LEFT = "float32 execution is taken to multiply its operands from the left."

# No positive float32 has a logarithm of this size, and exp is 0 or infinite well before it.
LARGEST_LOG = 128.0

BURIED_DEPTH = 64.0
IN_FLOAT32 = "run the model in float32, and pass --arithmetic float32"


def execution_error(graph: Graph, node: Node[Any], ranges: Ranges, arithmetic: Arithmetic) -> Tensor:
    """A bound (batch, *node.shape) on the node's own error; infinite where the runtime could overflow.

    `ranges` maps node indices to (low, high), each (batch, *shape), that hold the executed values.
    It needs the node's inputs and, because of folding, the linear nodes before them with their
    inputs. For the Input node it holds the exact input under index 0.
    """
    if arithmetic == Arithmetic.REAL:
        return ranges[0][0].new_zeros(()).expand(len(ranges[0][0]), *node.shape)
    precision = PRECISIONS[arithmetic]
    error = rule_for(node, EXECUTION_RULES)(graph, node, ranges, precision)
    if precision.subnormal:
        error = error + per_sample(float16.range_error(graph, node, ranges, precision), error)
    # The factor covers this module's own float64 rounding.
    error = (error * (1 + 2.0**-20) + FLOOR).nan_to_num(math.inf, math.inf)
    return error.expand(len(error), *node.shape)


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
    run = folded_run(graph, node)
    size = _magnitude(ranges, run[0].inputs[0])
    for folded in run[:-1]:
        size = _magnitude(ranges, folded.index).maximum(linear.apply(linear.absolute(folded), size))
    return size


def _weighted(graph: Graph, node: Node[Any], ranges: Ranges, precision: Precision) -> Tensor:
    op, size, unsigned = node.op, _unsigned_input(graph, node, ranges), linear.absolute(node)
    total, relative = linear.apply(unsigned, size), precision.in_sum(*fused_roundings(graph, node, precision))
    error = relative * total
    if isinstance(op, ops.Dense) and op.executed_error is not None:
        if precision.is_half:
            raise UnsupportedModel(
                node.name, f"its weights depend on how a 16-bit runtime rounds; {IN_FLOAT32}"
            )
        doubt = replace(node, op=replace(op, weight=op.executed_error.to(size)))
        error = error + (1 + relative) * linear.forward(doubt, size)
    return _within_limit(error, size, total, unsigned.op.weight.sum().expand(len(size)))


def _affine(graph: Graph, node: Node[ops.Affine], ranges: Ranges, precision: Precision) -> Tensor:
    size = _unsigned_input(graph, node, ranges)
    total = linear.apply(linear.absolute(node), size)
    factor = math.prod(
        growth(other.op) for other in folded_run(graph, node) if isinstance(other.op, ops.Affine)
    )
    error = precision.in_sum(*fused_roundings(graph, node, precision)) * total
    return _within_limit(error, size + node.op.center.abs(), total, factor=factor)


def _add(graph: Graph, node: Node[ops.Add], ranges: Ranges, precision: Precision) -> Tensor:
    total = _magnitude(ranges, node.inputs[0]) + _magnitude(ranges, node.inputs[1])
    return _within_limit(precision.in_sum(*fused_roundings(graph, node, precision)) * total, total)


def _input(graph: Graph, node: Node[ops.Input], ranges: Ranges, precision: Precision) -> Tensor:
    size = _magnitude(ranges, 0)
    return _within_limit(precision.unit * size, size)


def _moved(graph: Graph, node: Node[Any], ranges: Ranges, precision: Precision) -> Tensor:
    sizes = [_magnitude(ranges, source) for source in node.inputs]
    return _within_limit(sizes[0].new_zeros(len(sizes[0]), *[1] * len(node.shape)), *sizes)


def _gated_error(precision: Precision, size: Tensor) -> Tensor:
    return precision.curve_error * (1 + size)


def _clamp_error(precision: Precision, size: Tensor, floor: Tensor, ceiling: Tensor) -> Tensor:
    result = torch.maximum((-size).clamp(floor, ceiling).abs(), size.clamp(floor, ceiling).abs())
    # Only a limit is rounded, so a small floor still keeps a logarithm off its pole.
    limit = torch.maximum(*(end.abs().nan_to_num(posinf=0.0) for end in (floor, ceiling)))
    return _within_limit(precision.relative(2) * result.minimum(limit), result)


def _leaky_error(precision: Precision, size: Tensor, slope: Tensor) -> Tensor:
    scaled = (size + 1) * slope.abs()
    return _within_limit(precision.relative(4) * size * slope.abs(), scaled)


def _elu_error(precision: Precision, size: Tensor, alpha: Tensor) -> Tensor:
    return _within_limit(_gated_error(precision, size + alpha.abs()), size + alpha.abs())


CURVE_ERRORS: dict[str, Callable[..., Tensor]] = {
    "relu": lambda precision, size: torch.zeros_like(size),
    "leaky_relu": _leaky_error,
    "clamp": _clamp_error,
    "elu": _elu_error,
    **dict.fromkeys(
        ("tanh", "sigmoid"), lambda precision, size: torch.full_like(size, precision.curve_error)
    ),
    **dict.fromkeys(("hardswish", "softplus", "gelu", "gelu_tanh", "silu", "mish"), _gated_error),
    # A fast sine reduces its argument in the runtime's own precision.
    **dict.fromkeys(WAVES, lambda precision, size: precision.curve_error + precision.relative(8) * size),
}


def _exp_error(precision: Precision, result: Tensor, low: Tensor, high: Tensor) -> Tensor:
    size = torch.maximum(-low, high).clamp(max=LARGEST_LOG)
    return result * (precision.curve_error + precision.relative(4) * size).expm1()


def _power_error(precision: Precision, result: Tensor, low: Tensor, high: Tensor, exponent: Tensor) -> Tensor:
    size = torch.maximum(-low.log(), high.log()).clamp(max=LARGEST_LOG)
    return result * (precision.curve_error + precision.relative(8) * exponent.abs() * (1 + size)).expm1()


# Each takes a bound on the result's size, and the input's range.
LOCAL_ERRORS: dict[str, Callable[..., Tensor]] = {
    "exp": _exp_error,
    "log": lambda precision, result, low, high: precision.curve_error * (1 + result),
    "reciprocal": lambda precision, result, low, high: precision.curve_error * result,
    "power": _power_error,
    "square": lambda precision, result, low, high: precision.in_sum(0, 4) * result,
}


def _activation(graph: Graph, node: Node[ops.Activation], ranges: Ranges, precision: Precision) -> Tensor:
    size = _magnitude(ranges, node.inputs[0])
    if node.op.kind in LOCAL:
        box = ranges[node.inputs[0]]
        least, most = image(node.op, *box)
        result = torch.maximum(-least, most)
        error = LOCAL_ERRORS[node.op.kind](precision, result, *box, *node.op.parameters)
        return _within_limit(error, size, result, error)
    return _within_limit(CURVE_ERRORS[node.op.kind](precision, size, *node.op.parameters), size)


def _normalize(graph: Graph, node: Node[ops.Normalize], ranges: Ranges, precision: Precision) -> Tensor:
    size, x = _magnitude(ranges, node.inputs[0]), Ball.between(*ranges[node.inputs[0]])
    length, eps = node.shape[-1], node.op.eps
    if node.op.centered:
        x = x - x.row_mean()
    variance = x.least_magnitude.square().mean(-1, keepdim=True) + eps
    relative, floor = precision.in_sum(6 * length, 32), FLOOR + 64 * precision.subnormal
    # The variance may be computed as mean(x²) − mean(x)², so its error goes with mean(x²).
    doubt = (relative * (size.square().mean(-1, keepdim=True) + eps) + floor) / variance
    moved = relative * (size + size.mean(-1, keepdim=True)) + floor
    result = (x.magnitude / variance.sqrt()).clamp(max=math.sqrt(length))
    error = 2 * moved / variance.sqrt() + result * (doubt + 2 * precision.curve_error)
    return _within_limit(torch.where(doubt <= 0.5, error, math.inf), size, variance)


def _softmax(graph: Graph, node: Node[ops.Softmax], ranges: Ranges, precision: Precision) -> Tensor:
    size = _magnitude(ranges, node.inputs[0])
    (low, high), axis = (masked(node.op, end) for end in ranges[node.inputs[0]]), node.op.axis + 1
    # An entry far below its row's largest, as under a mask, gets a share of nearly 0 however it is rounded.
    buried = high + precision.relative(32) * size < low.amax(axis, keepdim=True) - BURIED_DEPTH
    largest = (size if node.op.log else size.masked_fill(buried, 0)).amax(axis, keepdim=True)
    shift = (
        precision.relative(8) * largest
        + precision.curve_error
        + precision.in_sum(node.shape[node.op.axis], 32)
    )
    if node.op.log and precision.subnormal:
        # It may be the logarithm of a share that is subnormal.
        shift = shift + 4 * precision.subnormal * (high.logsumexp(axis, keepdim=True) - low).exp()
    share = 1.0 if node.op.log else (high - low.logsumexp(axis, keepdim=True)).exp().clamp(max=1)
    return _within_limit(torch.where(shift <= 0.125, 4 * shift * share, math.inf), size)


def _length(graph: Graph, node: Node[ops.Length], ranges: Ranges, precision: Precision) -> Tensor:
    squares = _magnitude(ranges, node.inputs[0]).square().sum(-1, keepdim=True) + node.op.eps
    length = node.input_shapes[0][-1]
    # The root magnifies an underflow of the squares.
    underflow = math.sqrt(FLOOR + 4 * (length + 1) * precision.subnormal)
    error = (precision.in_sum(length, 16) + precision.curve_error) * squares.sqrt() + underflow
    return _within_limit(error, squares)


def _product(
    graph: Graph, node: Node[ops.Multiply | ops.MatMul], ranges: Ranges, precision: Precision
) -> Tensor:
    a, b = (_magnitude(ranges, source) for source in node.inputs)
    total = rule_for(node, VALUE_RULES)(node, a, b)
    # Fused attention moves the scale into a factor, and rescales its partial sums as it goes.
    counts = (4 * node.input_shapes[0][-1], 32) if isinstance(node.op, ops.MatMul) else (0, 4)
    return _within_limit(precision.in_sum(*counts) * total, a, b, total)


def _custom(graph: Graph, node: Node[ops.Custom], ranges: Ranges, precision: Precision) -> Tensor:
    if precision != PRECISIONS[Arithmetic.FLOAT32]:
        raise UnsupportedModel(node.name, f"its rule states its error in float32 alone; {IN_FLOAT32}")
    return custom.execution_error(graph, node, ranges)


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
    ops.Custom: _custom,
    **dict.fromkeys(ops.PRODUCTS, _product),
}
