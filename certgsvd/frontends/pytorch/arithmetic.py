"""Lowerings of sums, of products with constants, and of reductions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgsvd.frontends import layers
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pytorch.rule import Call, Operand, Rule, aten
from certgsvd.graph.graph import Node

PRODUCT = (
    "it multiplies or divides by a tensor that depends on the input, as gates and attention do, "
    "which is not supported; certify the part of the model without it"
)


def _scaled(builder: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else builder.affine(x, scale=factor)


def _weighted_sum(builder: Builder, a: Operand, a_weight: float, b: Operand, b_weight: float) -> Value:
    if not isinstance(a, Node):
        return _weighted_sum(builder, b, b_weight, a, a_weight)
    if isinstance(b, Node):
        return builder.add(_scaled(builder, a, a_weight), _scaled(builder, b, b_weight))
    if abs(b_weight) != 1:
        builder.assume(f"{builder.layer}: a constant times alpha or beta is taken as rounded to float64.")
    return builder.affine(a, scale=a_weight, shift=torch.as_tensor(b, dtype=torch.float64) * b_weight)


def _add(call: Call, input: Operand, other: Operand, alpha: float) -> Value:
    return _weighted_sum(call.builder, input, 1, other, alpha)


def _sub(call: Call, input: Operand, other: Operand, alpha: float) -> Value:
    return _weighted_sum(call.builder, input, 1, other, -alpha)


def _rsub(call: Call, input: Operand, other: Operand, alpha: float) -> Value:
    return _weighted_sum(call.builder, other, 1, input, -alpha)


def _mul(call: Call, input: Operand, other: Operand) -> Value:
    x, factor = (input, other) if isinstance(input, Node) else (other, input)
    if isinstance(factor, Node) or not isinstance(x, Node):
        call.builder.refuse(PRODUCT)
    return call.builder.affine(x, scale=factor)


def _div(call: Call, input: Value, other: Tensor | float, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        call.builder.refuse("a rounded quotient jumps, so it has no Lipschitz bound; drop rounding_mode")
    return call.builder.affine(input, divisor=other)


def _linear(call: Call, input: Value, weight: Tensor, bias: Tensor | None) -> Value:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return call.builder.dense(input, weight, bias)
    product = _matmul(call, input, weight.t())
    return product if bias is None else call.builder.affine(product, shift=bias)


def _matmul(call: Call, input: Value | Tensor, other: Value | Tensor) -> Value:
    builder = call.builder
    if isinstance(input, Node) and isinstance(other, Tensor):
        x, weight, axis = input, other.mT if other.ndim > 1 else other, len(input.shape) - 1
    elif isinstance(input, Tensor) and isinstance(other, Node):
        x, weight, axis = other, input, max(len(other.shape) - 2, 0)
    else:
        builder.refuse(PRODUCT)
    if weight.ndim > max(len(x.shape), 2) or any(length != 1 for length in weight.shape[:-2]):
        builder.refuse("a product with a stack of matrices is not supported; use a grouped convolution")
    product = builder.dense(x, weight.reshape(-1, weight.shape[-1]), axis=axis)
    if weight.ndim > 1:
        return product
    return builder.reshape(product, (*product.shape[:axis], *product.shape[axis + 1 :]))


def _addmm(
    call: Call, input: Operand, mat1: Value | Tensor, mat2: Value | Tensor, beta: float, alpha: float
) -> Value:
    if isinstance(mat1, Tensor) and isinstance(mat2, Tensor):
        call.builder.refuse("its matrices are both constant; write it as a sum instead of addmm")
    return _weighted_sum(call.builder, _matmul(call, mat1, mat2), alpha, input, beta)


def _reduce(
    call: Call,
    input: Value,
    dtype: torch.dtype | None,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    mean: bool,
) -> Value:
    return layers.reduce_sum(call.builder, input, dim or range(len(input.shape)), keepdim, mean)


BOTH = ("input", "other")

RULES: dict[Any, Rule] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), Rule(_add, BOTH)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar, aten.subtract.Tensor), Rule(_sub, BOTH)),
    **dict.fromkeys((aten.rsub.Tensor, aten.rsub.Scalar), Rule(_rsub, BOTH)),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.multiply.Tensor), Rule(_mul, BOTH)),
    **dict.fromkeys(
        (aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.divide.Tensor, aten.true_divide.Tensor),
        Rule(_div),
    ),
    aten.neg.default: Rule(lambda call, input: call.builder.affine(input, scale=-1.0)),
    aten.linear.default: Rule(_linear),
    aten.matmul.default: Rule(_matmul, BOTH),
    **dict.fromkeys(
        (aten.mm.default, aten.bmm.default),
        Rule(lambda call, input, mat2: _matmul(call, input, mat2), ("input", "mat2")),
    ),
    aten.addmm.default: Rule(_addmm, ("input", "mat1", "mat2")),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), Rule(partial(_reduce, mean=False))),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), Rule(partial(_reduce, mean=True))),
}
