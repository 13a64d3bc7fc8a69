"""The graph's exact value at a point, to many digits (lemma `wide-rules`).

An op or an activation without a rule here takes its float64 rule: sound, but no more precise.
"""

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mpmath
import torch
from torch import Tensor

from certgsvd.core.graph import linear
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.evaluate import masked, windows_of
from certgsvd.core.graph.graph import Graph, Node, rule_for, walk_to_output
from certgsvd.core.graph.ops import (
    Activation,
    Add,
    Affine,
    Concat,
    Conv,
    ConvTranspose,
    Dense,
    Gather,
    MatMul,
    MaxPool,
    Multiply,
    Normalize,
    Reshape,
    Shape,
    Softmax,
)
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.wide import MOST_TERMS, Wide, joined, product
from certgsvd.core.rigor.wide_functions import (
    any_exp,
    clamp,
    exp,
    inverse_root,
    log,
    normal_cdf,
    reciprocal,
    sin,
    tabulated,
)

# Below this share of nonzero weights, it pays to look for unused channels.
SPARSE = 0.01


def _in_float64(node: Node[Any], *inputs: Wide) -> Wide:
    return Wide.of(rule_for(node, ENCLOSURE_RULES)(node, *(x.ball() for x in inputs)), inputs[0].precision)


def _weighted(node: Node[Dense | Conv | ConvTranspose], x: Wide) -> Wide:
    weight, with_weight = node.op.weight, cache(partial(_with_weight, node))
    terms = linear.roundings(node) if isinstance(node.op, ConvTranspose) else weight[0].numel()
    if terms > MOST_TERMS:
        return _in_float64(node, x)
    value = product(lambda values, digit: with_weight(digit)(values), x, x.constant(weight), terms)
    return value if (bias := linear.offset(node)) is None else value + x.constant(bias)


def _with_weight(node: Node[Dense | Conv | ConvTranspose], weight: Tensor) -> Callable[[Tensor], Tensor]:
    """The node's linear part with another weight. It skips unused channels, as a low digit has many."""

    def forward(weight: Tensor, shape: Shape, x: Tensor) -> Tensor:
        op = dataclasses.replace(node.op, weight=weight)
        return linear.forward(dataclasses.replace(node, op=op, shape=shape), x)

    whole, op = partial(forward, weight, node.shape), node.op
    if isinstance(op, ConvTranspose) or (isinstance(op, Conv) and op.groups > 1):
        return whole
    if not 0 < weight.count_nonzero() < SPARSE * weight.numel():
        return whole
    rows, columns = (used.unique() for used in weight.nonzero().T[:2])
    axis = op.axis if isinstance(op, Dense) else 1
    part = partial(forward, weight[rows][:, columns], _resized(node.shape, axis, len(rows)))
    return lambda x: x.new_zeros(len(x), *node.shape).index_copy_(
        axis + 1, rows, part(x.index_select(axis + 1, columns))
    )


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _dense(node: Node[Dense], x: Wide) -> Wide:
    """A few outputs at a time, since the digits of a weight take ten times its memory."""
    parts = [_weighted(part, x) for part in linear.by_outputs(node)]
    return parts[0] if len(parts) == 1 else joined(lambda *digits: torch.cat(digits, node.op.axis + 1), parts)


def _affine(node: Node[Affine], x: Wide) -> Wide:
    op = node.op
    if op.eps is None:
        gain = x.constant(op.scale * op.divisor.sign()) * reciprocal(x.constant(op.divisor.abs()))
    else:
        gain = x.constant(op.scale) * inverse_root(x.constant(op.divisor) + x.constant(op.eps))
    return x * gain + (x.constant(op.shift) - x.constant(op.center) * gain)


def _moved(node: Node[Gather | Reshape], x: Wide) -> Wide:
    return x.rearranged(partial(linear.forward, node))


def _joined(node: Node[Add | Concat], *inputs: Wide) -> Wide:
    return joined(partial(linear.forward, node), inputs)


def _max_pool(node: Node[MaxPool], x: Wide) -> Wide:
    return x.largest(lambda entries: windows_of(node, entries).movedim(-1, 0).contiguous())


def _sum(x: Wide, axis: int) -> Wide:
    return product(lambda t, one: t.sum(axis, keepdim=True) * one, x, x.constant(1.0), x.rad.shape[axis])


def _normalize(node: Node[Normalize], x: Wide) -> Wide:
    if node.shape[-1] > MOST_TERMS:
        return _in_float64(node, x)
    share = reciprocal(x.constant(node.shape[-1]))
    if node.op.centered:
        x = x - _sum(x, -1) * share
    return x * inverse_root(_sum(x * x, -1) * share + x.constant(node.op.eps))


def _softmax(node: Node[Softmax], x: Wide) -> Wide:
    axis = node.op.axis + 1
    if node.op.log or node.shape[node.op.axis] > MOST_TERMS:
        return _in_float64(node, x)
    keep = x.rad.new_ones((), dtype=torch.bool) if node.op.keep is None else node.op.keep
    shifted = x - x.constant(masked(node.op, x.ball().mid).amax(axis, keepdim=True))
    weights = exp(shifted.rearranged(lambda t: t * keep)).rearranged(lambda t: t * keep)
    return weights * reciprocal(_sum(weights, axis))


def _matmul(node: Node[MatMul], a: Wide, b: Wide) -> Wide:
    terms = node.input_shapes[0][-1]
    return _in_float64(node, a, b) if terms > MOST_TERMS else product(torch.matmul, a, b, terms)


def _hardswish(x: Wide) -> Wide:
    return x * clamp(x + x.constant(3.0), 0.0, 6.0) * reciprocal(x.constant(6.0))


def _sigmoid(x: Wide) -> Wide:
    # σ(x) = ½ + s·(σ(s·x) − ½) for either sign s, and x's own keeps the exponential small.
    sign, half = x.constant(torch.where(x.ball().mid < 0, -1.0, 1.0)), x.constant(0.5)
    return half + sign * (reciprocal(x.constant(1.0) + exp(-(sign * x))) - half)


def _gelu_tanh(x: Wide) -> Wide:
    root = tabulated(lambda n: mpmath.sqrt(n / mpmath.pi), x.rad.new_full((), 8.0), x.precision)
    cubic = tabulated(lambda n: n / 10**6, x.rad.new_full((), 44715.0), x.precision)
    return x * _sigmoid(root * (x + cubic * x * x * x))


def _mish(x: Wide) -> Wide:
    # tanh(softplus(x)) = (1 − s²)/(1 + s²) for s = σ(−x).
    one, gate = x.constant(1.0), _sigmoid(-x)
    square = gate * gate
    return x * (one - square) * reciprocal(one + square)


def _reciprocal(x: Wide) -> Wide:
    sign = x.constant(x.ball().mid.sign())
    return sign * reciprocal(sign * x)


WIDE_CURVES: dict[str, Callable[..., Wide]] = {
    "relu": Wide.relu,
    "leaky_relu": lambda x, slope: x.relu() - (-x).relu() * x.constant(slope),
    "clamp": clamp,
    "hardswish": _hardswish,
    "elu": lambda x, alpha: x.relu() + (exp(-(-x).relu()) - x.constant(1.0)) * x.constant(alpha),
    "sigmoid": _sigmoid,
    "tanh": lambda x: _sigmoid(x + x) * x.constant(2.0) - x.constant(1.0),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_tanh": _gelu_tanh,
    "mish": _mish,
    "sin": sin,
    "cos": partial(sin, quarter_turns=1),
    "exp": any_exp,
    "log": log,
    "reciprocal": _reciprocal,
    "square": lambda x: x * x,
    "power": lambda x, exponent: any_exp(log(x) * x.constant(exponent)),
}


def _activation(node: Node[Activation], x: Wide) -> Wide:
    if node.op.kind not in WIDE_CURVES:
        return _in_float64(node, x)
    return WIDE_CURVES[node.op.kind](x, *node.op.parameters)


WIDE_RULES: dict[type, Callable[..., Wide]] = {
    **dict.fromkeys(ENCLOSURE_RULES, _in_float64),
    **dict.fromkeys((Conv, ConvTranspose), _weighted),
    **dict.fromkeys((Gather, Reshape), _moved),
    **dict.fromkeys((Add, Concat), _joined),
    Dense: _dense,
    Affine: _affine,
    Activation: _activation,
    MaxPool: _max_pool,
    Normalize: _normalize,
    Softmax: _softmax,
    Multiply: lambda node, a, b: a * b,
    MatMul: _matmul,
}


def enclose_wide(graph: Graph, points: Tensor | Ball, precision: int) -> Wide:
    """A ball (batch, outputs) around the exact f(points), from `precision` digits. May overflow."""
    output = walk_to_output(graph, WIDE_RULES, Wide.of(points, precision))
    return output.rearranged(lambda t: t.reshape(len(t), -1))
