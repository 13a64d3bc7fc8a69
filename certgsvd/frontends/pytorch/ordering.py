"""Lowerings of maxima, minima and sorting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgsvd.frontends import layers, moves, sorting
from certgsvd.frontends.builder import Value
from certgsvd.frontends.pytorch.rule import Call, Rule, aten


def _of_two(largest: bool, call: Call, input: Value | Tensor, other: Value | Tensor) -> Value:
    if not isinstance(input, Tensor) and not isinstance(other, Tensor):
        return sorting.min_max(call.builder, input, other)[largest]
    x, limit = (other, input) if isinstance(input, Tensor) else (input, other)
    assert isinstance(limit, Tensor) and not isinstance(x, Tensor)
    return call.builder.activation(x, "clamp", *((limit, math.inf) if largest else (-math.inf, limit)))


def over_axes(largest: bool, call: Call, input: Value, dim: Sequence[int], keepdim: bool) -> Value:
    builder = call.builder
    rows, shape = moves.reduced_rows(builder, input, dim or range(len(input.shape)), keepdim)
    if rows.shape[1] == 2:
        first, second = (moves.take(builder, input, side) for side in rows.unbind(1))
        return builder.reshape(sorting.min_max(builder, first, second)[largest], shape)
    x = moves.take(builder, input, rows[None])
    x = layers.max_pool(
        builder, x if largest else builder.affine(x, scale=-1.0), [torch.arange(rows.shape[1])[None]]
    )
    return builder.reshape(x if largest else builder.affine(x, scale=-1.0), shape)


def _with_indices(largest: bool, call: Call, input: Value, dim: int, keepdim: bool) -> list[Value]:
    return [over_axes(largest, call, input, [dim], keepdim)]


def _both_ends(call: Call, input: Value, dim: int | None, keepdim: bool) -> list[Value]:
    return [
        over_axes(largest, call, input, [] if dim is None else [dim], keepdim) for largest in (False, True)
    ]


def _sort(call: Call, input: Value, dim: int, descending: bool, stable: bool | None = None) -> list[Value]:
    return [sorting.sort(call.builder, input, dim, descending)]


def _top(call: Call, input: Value, k: int, dim: int, largest: bool, sorted: bool) -> list[Value]:
    if not sorted:
        call.builder.refuse("with sorted=False its values come in no fixed order; drop that argument")
    ordered = sorting.sort(call.builder, input, dim, descending=largest)
    return [moves.rearrange(call.builder, ordered, lambda positions: positions.narrow(dim, 0, k))]


BOTH = ("input", "other")

RULES: dict[Any, Rule] = {
    **dict.fromkeys((aten.maximum.default, aten.max.other), Rule(partial(_of_two, True), BOTH)),
    **dict.fromkeys((aten.minimum.default, aten.min.other), Rule(partial(_of_two, False), BOTH)),
    aten.amax.default: Rule(partial(over_axes, True)),
    aten.amin.default: Rule(partial(over_axes, False)),
    aten.max.dim: Rule(partial(_with_indices, True)),
    aten.min.dim: Rule(partial(_with_indices, False)),
    aten.aminmax.default: Rule(_both_ends),
    **dict.fromkeys((aten.sort.default, aten.sort.stable), Rule(_sort)),
    aten.msort.default: Rule(lambda call, input: sorting.sort(call.builder, input, 0)),
    aten.topk.default: Rule(_top),
}
