"""Lowerings of sums, of products, and of reductions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.graph import Node
from certgsvd.frontends import einsum, entrywise, pending, spelled_norms
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pytorch.rule import Call, Operand, Rule, aten, refusal


def _scaled(builder: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else builder.affine(x, scale=factor)


def _weighted_sum(builder: Builder, a: Operand, a_weight: float, b: Operand, b_weight: float) -> Value:
    if not isinstance(a, Node):
        return _weighted_sum(builder, b, b_weight, a, a_weight)
    if isinstance(b, Node) and (a_weight, b_weight) == (1, -1):
        return spelled_norms.difference(builder, a, b)
    if isinstance(b, Node):
        return builder.add(_scaled(builder, a, a_weight), _scaled(builder, b, b_weight))
    if abs(b_weight) != 1:
        builder.assume(f"{builder.layer}: a constant times alpha or beta is taken as rounded to float64.")
    shift = torch.as_tensor(b, dtype=torch.float64) * b_weight
    y = builder.affine(a, scale=a_weight, shift=shift)
    if a_weight == 1:
        spelled_norms.note_shift(builder, y, a, shift)
    return y


def _add(call: Call, input: Operand, other: Operand, alpha: float) -> Value:
    return _weighted_sum(call.builder, input, 1, other, alpha)


def _sub(call: Call, input: Operand, other: Operand, alpha: float) -> Value:
    return _weighted_sum(call.builder, input, 1, other, -alpha)


def _rsub(call: Call, input: Operand, other: Operand, alpha: float) -> Value:
    return _weighted_sum(call.builder, other, 1, input, -alpha)


def _mul(call: Call, input: Operand, other: Operand) -> Value:
    builder = call.builder
    if not isinstance(input, Node):
        return _mul(call, other, input)
    if isinstance(other, Node):
        return entrywise.multiply(builder, input, other)
    if pending.is_activation(input, "reciprocal") and not isinstance(other, Tensor) and other == 1:
        return input  # torch writes 1/x so.
    return builder.affine(input, scale=other)


def _div(call: Call, input: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        call.builder.refuse("a rounded quotient jumps, so it has no Lipschitz bound; drop rounding_mode")
    if isinstance(other, Node):
        numerator = input if isinstance(input, Node) else torch.as_tensor(input, dtype=torch.float64)
        return entrywise.divide(call.builder, numerator, other)
    assert isinstance(input, Node)
    return call.builder.affine(input, divisor=other)


def _linear(call: Call, input: Value, weight: Tensor, bias: Tensor | None) -> Value:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return call.builder.dense(input, weight, bias)
    product = _matmul(call, input, weight.t())
    return product if bias is None else call.builder.affine(product, shift=bias)


def _matmul(call: Call, input: Value | Tensor, other: Value | Tensor) -> Value:
    return einsum.matmul(call.builder, input, other)


def _addmm(
    call: Call, input: Operand, mat1: Value | Tensor, mat2: Value | Tensor, beta: float, alpha: float
) -> Value:
    if isinstance(mat1, Tensor) and isinstance(mat2, Tensor):
        call.builder.refuse("its matrices are both constant; write it as a sum instead of addmm")
    return _weighted_sum(call.builder, _matmul(call, mat1, mat2), alpha, input, beta)


def _baddbmm(
    call: Call, input: Operand, batch1: Value | Tensor, batch2: Value | Tensor, beta: float, alpha: float
) -> Value:
    return _addmm(call, input, batch1, batch2, beta, alpha)


def _reduce(
    call: Call,
    input: Value,
    dtype: torch.dtype | None,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    mean: bool,
) -> Value:
    return spelled_norms.reduce(call.builder, input, dim or range(len(input.shape)), keepdim, mean)


def _variance(
    call: Call,
    input: Value,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: float | None = None,
) -> Value:
    lost = int(unbiased) if correction is None else correction
    if lost not in (0, 1):
        call.builder.refuse(f"a correction of {correction} is not supported; use 0 or 1")
    return spelled_norms.variance(call.builder, input, dim or range(len(input.shape)), keepdim, int(lost))


def _variance_and_mean(
    call: Call,
    input: Value,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: float | None = None,
) -> list[Value]:
    mean = _reduce(call, input, None, dim, keepdim, mean=True)
    return [_variance(call, input, dim, keepdim, unbiased, correction), mean]


BOTH = ("input", "other")
ADDED_PRODUCTS = (aten.addmm.default, aten.baddbmm.default)

RULES: dict[Any, Rule] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), Rule(_add, BOTH)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar, aten.subtract.Tensor), Rule(_sub, BOTH)),
    **dict.fromkeys((aten.rsub.Tensor, aten.rsub.Scalar), Rule(_rsub, BOTH)),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.multiply.Tensor), Rule(_mul, BOTH)),
    **dict.fromkeys(
        (aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.divide.Tensor, aten.true_divide.Tensor),
        Rule(_div, BOTH),
    ),
    aten.neg.default: Rule(lambda call, input: call.builder.affine(input, scale=-1.0)),
    aten.linear.default: Rule(_linear),
    aten.matmul.default: Rule(_matmul, BOTH),
    **dict.fromkeys(
        (aten.mm.default, aten.bmm.default),
        Rule(lambda call, input, mat2: _matmul(call, input, mat2), ("input", "mat2")),
    ),
    aten.addmm.default: Rule(_addmm, ("input", "mat1", "mat2")),
    aten.baddbmm.default: Rule(_baddbmm, ("input", "batch1", "batch2")),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), Rule(partial(_reduce, mean=False))),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), Rule(partial(_reduce, mean=True))),
    **dict.fromkeys((aten.var.default, aten.var.dim, aten.var.correction), Rule(_variance)),
    **dict.fromkeys(
        (aten.var_mean.default, aten.var_mean.dim, aten.var_mean.correction), Rule(_variance_and_mean)
    ),
    **dict.fromkeys(
        (aten.std.default, aten.std.dim, aten.std.correction),
        refusal("a standard deviation is not supported; write a LayerNorm as (x − mean)/√(var + eps)"),
    ),
}
