"""Lowerings of attention, gates, powers, lengths and Einstein sums."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from certgsvd.frontends import attention, einsum, lengths, moves
from certgsvd.frontends.builder import Value
from certgsvd.frontends.pytorch.normalization import RANDOM
from certgsvd.frontends.pytorch.rule import Call, Rule, aten

Part = Value | Tensor

MAX_POWER = 16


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
        masks += (attention.causal_mask(query.shape[-2], key.shape[-2]),)
    queries, keys, values = (moves.as_value(call.builder, part) for part in (query, key, value))
    return attention.attend(call.builder, queries, keys, values, scale=scale, masks=masks)


def _einsum(call: Call, equation: str, tensors: Sequence[Part], path: Sequence[int] | None) -> Value:
    return einsum.einsum(call.builder, equation, tensors)


def _glu(call: Call, input: Value, dim: int) -> Value:
    builder = call.builder
    value, gate = (moves.take(builder, input, half) for half in moves.positions_of(input).chunk(2, dim))
    return builder.multiply(value, builder.activation(gate, "sigmoid"))


def _power(call: Call, input: Value, exponent: float) -> Value:
    if exponent == 0.5:
        return lengths.root(call.builder, input)
    if exponent not in range(1, MAX_POWER + 1):
        call.builder.refuse(f"a power of {exponent} is not supported; use a whole one from 1 to {MAX_POWER}")
    result = input
    for _ in range(int(exponent) - 1):
        result = call.builder.multiply(result, input)
    return result


def _vector_norm(
    call: Call, input: Value, ord: float, dim: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None
) -> Value:
    if ord != 2:
        call.builder.refuse(f"a norm of order {ord} is not supported; write it with abs, and sum or amax")
    return lengths.length(call.builder, input, dim or range(len(input.shape)), keepdim)


RULES: dict[Any, Rule] = {
    aten.scaled_dot_product_attention.default: Rule(_attention, ("query", "key", "value")),
    aten.einsum.default: Rule(_einsum, ("tensors",)),
    aten.glu.default: Rule(_glu),
    aten.pow.Tensor_Scalar: Rule(_power),
    aten.square.default: Rule(lambda call, input: _power(call, input, 2)),
    aten.sqrt.default: Rule(lambda call, input: _power(call, input, 0.5)),
    aten.linalg_vector_norm.default: Rule(_vector_norm),
}
