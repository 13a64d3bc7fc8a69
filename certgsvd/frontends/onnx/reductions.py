"""Lowerings of sums and lengths over axes, and of maxima, minima and sorting."""

import math
from functools import reduce

import torch

from certgsvd.frontends import entrywise, moves, sorting, spelled_norms
from certgsvd.frontends.builder import Value
from certgsvd.frontends.onnx.call import Call


def reduce_sum(call: Call, mean: bool) -> Value:
    keepdim = bool(call.attribute("keepdims"))
    return spelled_norms.reduce(call.builder, call.x, _reduced_axes(call), keepdim, mean)


def reduce_l2(call: Call) -> Value:
    return spelled_norms.length(call.builder, call.x, _reduced_axes(call), bool(call.attribute("keepdims")))


def reduce_l1(call: Call) -> Value:
    keepdim = bool(call.attribute("keepdims"))
    return spelled_norms.sum_of_sizes(call.builder, call.x, _reduced_axes(call), keepdim)


def unit_vectors(call: Call) -> Value:
    norm = spelled_norms.sum_of_sizes if call.choice("p", [1, 2]) == 1 else spelled_norms.length
    return entrywise.divide(call.builder, call.x, norm(call.builder, call.x, [call.attribute("axis")], True))


def extreme(call: Call, largest: bool) -> Value:
    builder, (computed, limits) = call.builder, call.computed_and_constants()
    x = reduce(lambda a, b: sorting.min_max(builder, a, b)[largest], computed)
    if not limits:
        return x
    if largest:
        return builder.activation(x, "clamp", reduce(torch.maximum, limits), math.inf)
    return builder.activation(x, "clamp", -math.inf, reduce(torch.minimum, limits))


def reduce_extreme(call: Call, largest: bool) -> Value:
    builder, axes = call.builder, _reduced_axes(call)
    x = call.x if largest else builder.affine(call.x, scale=-1.0)
    rows, shape = moves.reduced_rows(builder, x, axes, bool(call.attribute("keepdims")))
    y = builder.max_over(builder.reshape(x, (1, 1, x.size)), rows - 1, [len(rows)])
    return builder.reshape(y if largest else builder.affine(y, scale=-1.0), shape)


def sort(call: Call) -> list[Value]:
    """A TopK of all entries, which is how exporters write a sort."""
    x, axis = call.x, call.attribute("axis")
    if torch.tensor(call.setting("k", 1)).item() != x.shape[axis]:
        call.refuse("TopK is supported only as a sort of all entries; export the model up to its scores")
    call.choice("sorted", [1], default=1)
    return [sorting.sort(call.builder, x, axis, descending=bool(call.attribute("largest", 1)))]


def _reduced_axes(call: Call) -> tuple[int, ...]:
    axes = call.setting("axes", 1, [])
    if not call.attribute("noop_with_empty_axes") and not axes:
        axes = range(len(call.x.shape))
    return call.builder.axes(call.x, axes)
