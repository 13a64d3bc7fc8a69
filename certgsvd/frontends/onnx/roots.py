"""Lowerings of powers and roots, and of the LayerNorm and RMSNorm that exporters spell out with them.

Each step of (x − mean x)/√(mean((x − mean x)²) + eps) is lowered as it comes, and leaves a fact about its
result. The division reads those facts and starts again from x, so that the steps fall away.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold_left

from torch import Tensor

from certgsvd.frontends import layers, lengths, moves
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.onnx.call import Call
from certgsvd.frontends.pending import RECIPROCAL, is_activation
from certgsvd.graph import ops

HIGHEST_POWER = 8


@dataclass(frozen=True)
class Total:
    """The sum or the mean of x over the axes, plus eps."""

    x: Value
    axes: tuple[int, ...]
    mean: bool
    eps: float = 0.0

    @property
    def count(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes)

    @property
    def kept_shape(self) -> ops.Shape:
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(self.x.shape))


@dataclass(frozen=True)
class Root:
    """The root of that total, taken of the squares of its x."""

    of: Total


@dataclass(frozen=True)
class Deviation:
    """x minus that mean of it."""

    of: Total


def reduce(call: Call, mean: bool) -> Value:
    axes = reduced_axes(call)
    y = layers.reduce_sum(call.builder, call.x, axes, bool(call.attribute("keepdims")), mean)
    if axes:
        call.facts[y] = Total(call.x, axes, mean)
    return y


def reduced_axes(call: Call) -> tuple[int, ...]:
    axes: Sequence[int] = call.setting("axes", 1, [])
    if not call.attribute("noop_with_empty_axes") and not axes:
        axes = range(len(call.x.shape))
    return tuple(sorted({call.builder.axis(call.x, axis) for axis in axes}))


def reduce_l2(call: Call) -> Value:
    axes = reduced_axes(call)
    y = lengths.length(call.builder, call.x, axes, bool(call.attribute("keepdims")))
    call.facts[y] = Root(Total(call.x, axes, mean=False))
    return y


def note_shift(call: Call, y: Value, x: Value, constant: Tensor) -> None:
    """y is x + constant."""
    total = call.facts.get(x)
    if isinstance(total, Total) and not total.eps and constant.numel() == 1 and y.shape == x.shape:
        call.facts[y] = replace(total, eps=float(constant))


def note_difference(call: Call, y: Value, a: Value, b: Value) -> None:
    """y is a − b."""
    total = call.facts.get(b)
    if isinstance(total, Total) and total == Total(a, total.axes, mean=True) and b.shape == total.kept_shape:
        call.facts[y] = Deviation(total)


def power(call: Call) -> Value:
    x, exponents = call.x, call.weight(1)
    exponent = float(exponents.flatten()[0])
    if (exponents != exponent).any() or exponent not in (-1, -0.5, 0.5, *range(1, HIGHEST_POWER + 1)):
        call.refuse(f"its exponent is not supported; use one whole number from 1 to {HIGHEST_POWER}")
    y = (
        square_root(call)
        if abs(exponent) == 0.5
        else fold_left(call.builder.multiply, [x] * int(abs(exponent)))
    )
    return call.builder.broadcast(y if exponent > 0 else inverse(call.builder, y), exponents.shape)


def square_root(call: Call) -> Value:
    y, total = lengths.root(call.builder, call.x), call.facts.get(call.x)
    if isinstance(total, Total) and isinstance(total.x.op, ops.Multiply):
        call.facts[y] = Root(replace(total, x=call.builder.source(total.x)))
    return y


def reciprocal(call: Call) -> Value:
    return inverse(call.builder, call.x)


def inverse(builder: Builder, x: Value) -> Value:
    return builder.activation(x, RECIPROCAL)


def normalized(call: Call, x: Value, factor: Value) -> Value | None:
    """x·factor, if the factor is one over the root mean square of x, or over its length."""
    builder = call.builder
    if not is_activation(factor, RECIPROCAL):
        return None
    root = call.facts.get(builder.source(factor))
    if not isinstance(root, Root) or factor.shape != root.of.kept_shape:
        return None
    total, deviation = root.of, call.facts.get(x)
    centered = isinstance(deviation, Deviation) and deviation.of.axes == total.axes
    # Some models subtract the mean twice over, once for each use.
    if x is not total.x and not (centered and deviation == call.facts.get(total.x)):
        return None
    source = call.facts[x].of.x if centered else x
    places = moves.reduced_rows(builder, x, total.axes, keepdim=False)[0]
    rows = builder.rearrange(source, lambda positions: positions.flatten()[places - 1])
    if total.mean:
        y = builder.normalize(rows, total.eps, centered)
    else:
        eps = total.eps / total.count
        if total.count & (total.count - 1):
            builder.assume(f"{builder.layer}: its eps over the row's length is taken as rounded to float64.")
        y = builder.affine(builder.normalize(rows, eps, centered), divisor=float(total.count), eps=0.0)
    order = places.flatten().argsort()
    return builder.rearrange(y, lambda positions: positions.flatten()[order].view(x.shape))
