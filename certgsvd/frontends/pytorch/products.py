"""Lowerings of attention, gates, powers, lengths and Einstein sums."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgsvd.frontends import attention, einsum, entrywise, moves, spelled_norms
from certgsvd.frontends.builder import Value
from certgsvd.frontends.pytorch.normalization import RANDOM
from certgsvd.frontends.pytorch.ordering import over_axes
from certgsvd.frontends.pytorch.rule import Call, Rule, aten

Part = Value | Tensor


def _attention(
    call: Call,
    query: Part,
    key: Part,
    value: Part,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    if dropout_p != 0:
        call.builder.refuse(RANDOM)
    masks: tuple[Tensor, ...] = () if attn_mask is None else (attn_mask,)
    if is_causal:
        masks += (attention.causal_mask(call.builder, query.shape[-2], key.shape[-2]),)
    queries, keys, values = (moves.as_value(call.builder, part) for part in (query, key, value))
    return attention.attend(call.builder, queries, keys, values, scale=scale, masks=masks)


def _einsum(call: Call, equation: str, tensors: Sequence[Part], path: Sequence[int] | None) -> Value:
    return einsum.einsum(call.builder, equation, tensors)


def _glu(call: Call, input: Value, dim: int) -> Value:
    builder = call.builder
    value, gate = (moves.take(builder, input, half) for half in moves.positions_of(input).chunk(2, dim))
    return builder.multiply(value, builder.activation(gate, "sigmoid"))


def _power(call: Call, input: Value, exponent: float) -> Value:
    return entrywise.power(call.builder, input, exponent)


def _vector_norm(
    call: Call, input: Value, ord: float, dim: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None
) -> Value:
    builder, axes = call.builder, dim or range(len(input.shape))
    if ord == 2:
        return spelled_norms.length(builder, input, axes, keepdim)
    if ord == 1:
        return spelled_norms.sum_of_sizes(builder, input, axes, keepdim)
    if ord != math.inf:
        builder.refuse(f"a norm of order {ord} is not supported; write it with abs, powers and a sum")
    return over_axes(True, call, builder.activation(input, "leaky_relu", -1.0), axes, keepdim)


RULES: dict[Any, Rule] = {
    aten.scaled_dot_product_attention.default: Rule(_attention, ("query", "key", "value")),
    aten.einsum.default: Rule(_einsum, ("tensors",)),
    aten.glu.default: Rule(_glu),
    aten.pow.Tensor_Scalar: Rule(_power),
    aten.square.default: Rule(partial(_power, exponent=2)),
    aten.sqrt.default: Rule(partial(_power, exponent=0.5)),
    aten.rsqrt.default: Rule(partial(_power, exponent=-0.5)),
    aten.reciprocal.default: Rule(partial(_power, exponent=-1)),
    aten.linalg_vector_norm.default: Rule(_vector_norm),
}
