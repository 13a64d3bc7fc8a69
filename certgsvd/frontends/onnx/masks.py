"""Lowerings of constant masks, and of the Attention op."""

import math

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from certgsvd.frontends import attention, moves
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.masks import add_bias, hide, is_masked
from certgsvd.frontends.onnx.call import Call, Operand, exact

# Exporters write float32's lowest number for −∞. Nothing that low is meant as a number.
LOWEST_FINITE = -(2.0**126)


def shifted(builder: Builder, x: Value, constant: Tensor) -> Value:
    """x plus a constant, where either may hold −∞."""
    constant = _with_infinities(builder, constant)
    if not is_masked(x) and not constant.isneginf().any():
        return builder.affine(x, shift=constant)
    return add_bias(builder, x, constant)


def where(call: Call) -> Operand:
    builder, condition, (a, b) = call.builder, call.constant(0), call.all_operands()[1:]
    chosen = torch.from_numpy(np.array(condition, bool))
    if isinstance(a, np.ndarray):
        a, b, chosen = b, a, ~chosen
    assert not isinstance(a, np.ndarray)
    a = builder.broadcast(a, chosen.shape, b.shape)
    if chosen.all():
        return a
    if not isinstance(b, np.ndarray):
        return builder.add(_only(builder, a, chosen), _only(builder, builder.broadcast(b, a.shape), ~chosen))
    fill = _with_infinities(builder, torch.where(chosen, 0.0, exact(b)))
    replaced = ~chosen & ~fill.isneginf()
    if replaced.any():
        return shifted(builder, _only(builder, a, ~replaced), fill)
    return hide(builder, a, chosen)


def is_nan(call: Call) -> np.ndarray:
    """Exporters guard a softmax against rows that are all masked. Those are refused, so nothing is NaN."""
    x = call.x
    if call.producers[0] is None or call.producers[0].node.op_type != "Softmax":
        call.refuse("IsNaN is supported only after a Softmax; remove the test")
    return np.zeros(x.shape, bool)


def attend(call: Call) -> Value:
    builder = call.builder
    call.choice("softcap", [0.0])
    call.choice("softmax_precision", [TensorProto.FLOAT, TensorProto.DOUBLE], default=TensorProto.FLOAT)
    for side in ("left_window_size", "right_window_size"):
        call.choice(side, [-1], default=-1)
    call.without_effect("qk_matmul_output_mode")
    queries, keys, values = (call.value(position) for position in range(3))
    heads, shared = call.attribute("q_num_heads"), call.attribute("kv_num_heads")
    packed = len(queries.shape) == 3
    if packed:
        queries = _by_heads(builder, queries, heads)
        keys, values = _by_heads(builder, keys, shared), _by_heads(builder, values, shared)
    masks = _masks(call, queries.shape[-2], keys.shape[-2])
    y = attention.attend(builder, queries, keys, values, scale=call.attribute("scale"), masks=masks)
    return builder.rearrange(y, lambda positions: positions.transpose(1, 2).flatten(2)) if packed else y


def _by_heads(builder: Builder, x: Value, heads: int) -> Value:
    return moves.rearrange(builder, x, lambda positions: positions.unflatten(2, (heads, -1)).transpose(1, 2))


def _masks(call: Call, queries: int, keys: int) -> tuple[Tensor, ...]:
    causal = (attention.causal_mask(call.builder, queries, keys),) if call.attribute("is_causal") else ()
    if (given := call.constant(3)) is None:
        return causal
    if given.shape[-1:] != (keys,):
        call.refuse(f"its mask does not span its {keys} keys; write the mask out")
    if given.dtype == bool:
        return (*causal, torch.from_numpy(given.copy()))
    return (*causal, _with_infinities(call.builder, exact(given)))


def _with_infinities(builder: Builder, constant: Tensor) -> Tensor:
    lowest = (constant <= LOWEST_FINITE) & constant.isfinite()
    if not lowest.any():
        return constant
    builder.assume("Where a mask holds about the lowest float, it is taken as −∞.")
    return constant.masked_fill(lowest, -math.inf)


def _only(builder: Builder, x: Value, kept: Tensor) -> Value:
    return builder.rearrange(x, lambda positions: positions * kept)
